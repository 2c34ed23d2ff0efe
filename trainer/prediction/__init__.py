"""Predicts files with an export, and checks them for drift."""
