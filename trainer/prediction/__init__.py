"""Rows through an export."""
