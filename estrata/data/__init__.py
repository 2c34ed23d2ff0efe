"""File formats, the one reader, and running Beam."""
