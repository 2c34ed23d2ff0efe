"""What roles tell each other, through small files in the model folder."""
