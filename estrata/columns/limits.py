"""Sizes past which estrata refuses at once, instead of running out of memory later."""

MAX_COLUMNS = 10_000
MAX_CELL_BYTES = 1 << 20
MAX_CLASSES = 2_000
MAX_SLICE_VALUES = 1_000
MAX_VOCABULARY = 10_000  # Of those in the manifest.
MAX_IDS = 10_000_000  # Of one column. Rarer values share hashed buckets.
MAX_ROW_IDS = 1_000  # Of one list or text. A longer one is thinned, not refused.
