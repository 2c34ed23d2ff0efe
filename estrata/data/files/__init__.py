"""From files of any format to typed record batches."""
