"""The names of the columns that estrata adds to rows."""

ROW_ID, STRATUM, WEIGHT = "__row__", "__stratum__", "__weight__"
# A uint64 hash that evaluation rows share if they are correlated, such as the rows of one group.
# If the column is absent, the rows are independent.
UNIT = "__unit__"
# If a sample is drawn from a random subset, the number of rows that each row of it represents.
PART_WEIGHT = "__part_weight__"
