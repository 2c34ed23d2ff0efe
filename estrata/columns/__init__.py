"""One class for each kind of column, and how cells are parsed."""
