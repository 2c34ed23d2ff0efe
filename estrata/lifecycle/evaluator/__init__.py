"""Evaluating checkpoints, and exporting them."""
