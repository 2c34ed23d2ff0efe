"""The names of the columns that estrata adds to rows."""

ROW_ID, STRATUM, WEIGHT = "__row__", "__stratum__", "__weight__"
# Of evaluation rows: a uint64 hash that rows share if they are not independent, as in one group.
# Where the column is absent, each row stands alone.
UNIT = "__unit__"
# Of a sample that was drawn from a random part of the rows: how many each of that part stands for.
PART_WEIGHT = "__part_weight__"
