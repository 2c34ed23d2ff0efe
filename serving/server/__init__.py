"""A local server with TF Serving's flags and protocol."""
