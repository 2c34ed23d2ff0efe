"""The `estrata` command. Each file parses, calls and prints."""
