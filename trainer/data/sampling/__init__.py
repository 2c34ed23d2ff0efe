"""Strata, and how many rows each gives."""
