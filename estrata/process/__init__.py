"""This Python process: its environment, its optional packages and its start."""
