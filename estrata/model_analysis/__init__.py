"""Evaluates any SavedModel on files: what `estrata evaluate` and `estrata.evaluate` do."""
