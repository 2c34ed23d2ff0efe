"""Reads data files of any supported format, and runs Beam pipelines over them."""
