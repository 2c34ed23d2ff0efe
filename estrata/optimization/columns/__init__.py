"""Fewer ops for feature columns, and for the sparse lookups that they are made of."""
