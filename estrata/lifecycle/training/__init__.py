"""What one trainer runs: the training loop, its input, checkpoints, all-reduce and the server."""
