"""Runs an input's functions on a batch of records at a time. `iterators.rewrite` is the entry."""
