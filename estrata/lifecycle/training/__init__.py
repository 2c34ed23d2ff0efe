"""One trainer's work: the loop, its input, saving, all-reduce and the server."""
