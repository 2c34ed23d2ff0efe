"""The `estrata` command line. Commands only parse options, call the library and print."""
