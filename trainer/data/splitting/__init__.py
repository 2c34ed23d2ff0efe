"""Choosing a rule that holds rows out, and applying it to each row."""
