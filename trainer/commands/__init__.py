"""The `estrata` command. Each of its commands parses, calls and prints."""
