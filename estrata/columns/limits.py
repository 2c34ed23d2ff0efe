"""Size limits. Past most of them estrata raises at once, instead of running out of memory later."""

MAX_COLUMNS = 10_000
MAX_CELL_BYTES = 1 << 20
MAX_CLASSES = 2_000
MAX_SLICE_VALUES = 1_000
MAX_VOCABULARY = 10_000  # Values in a small vocabulary, which the manifest holds.
MAX_IDS = 10_000_000  # Values in a large vocabulary. Rarer values share hashed buckets.
MAX_ROW_IDS = 1_000  # Items in one list or text. A longer one is subsampled.
