"""The names of the columns that estrata adds to rows."""

ROW_ID = "__row__"
STRATUM = "__stratum__"
WEIGHT = "__weight__"
# A uint64 hash that evaluation rows share if they are correlated, such as the rows of one group.
# If the column is absent, the rows are independent.
UNIT = "__unit__"
# When a sample is drawn from a random subset of the data: the rows of data per row of the subset.
PART_WEIGHT = "__part_weight__"
CLUSTER = "__cluster__"  # In a sample of whole groups: the id of the group that was drawn.
