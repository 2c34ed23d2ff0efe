"""The Arrow files that hold a job's labelled rows while it is prepared."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.arrow import decode_values
from estrata.data.arrow_files import read_arrow
from estrata.data.reserved import ROW_ID, UNIT
from trainer.data.splitting.splitter import LocatedRows, Splitter


class Part(NamedTuple):
    """One file of labelled rows."""

    path: str
    first_row: int  # The `ROW_ID` of its first row. Ids run on from one part to the next.
    rows: int
    # One (first row in this part, that row's location) per input file. A row's location is a
    # hash of its file's first row, plus its index in that file.
    origins: tuple[tuple[int, int], ...] = ((0, 0),)

    @property
    def row_ids(self) -> NDArray[np.int64]:
        return np.arange(self.first_row, self.first_row + self.rows)

    def side_file(self, name: str) -> str:
        """Returns the path of a file in which a pipeline step stores its results for this part."""
        return f"{self.path}.{name}"

    def read_encoded(self) -> pa.RecordBatch:
        """Reads the rows, with `ROW_ID`. For speed, text may stay dictionary-encoded."""
        return read_arrow(self.path).append_column(ROW_ID, pa.array(self.row_ids))

    def read(self, mask: NDArray[np.bool_] | None = None) -> pa.RecordBatch:
        """Reads the rows, or those that `mask` selects, with `ROW_ID`."""
        rows = self.read_encoded()
        return decode_dictionaries(rows if mask is None else rows.filter(mask))

    def locate(self, rows: pa.RecordBatch) -> LocatedRows:
        """Pairs some of this part's rows with their locations in their input files."""
        offsets = (rows.column(ROW_ID).to_numpy() - self.first_row).view(np.uint64)
        starts, locations = np.array(self.origins, np.uint64).T
        files = np.searchsorted(starts, offsets, "right") - 1 if len(starts) > 1 else 0
        return LocatedRows(rows, offsets + (locations - starts)[files])

    def with_units(self, rows: pa.RecordBatch, splitter: Splitter | None) -> pa.RecordBatch:
        """Adds the `UNIT` column to some of this part's rows, if there is a split."""
        if not splitter:
            return rows
        return rows.append_column(UNIT, pa.array(splitter.units(self.locate(rows)), pa.uint64()))


def decode_dictionaries(rows: pa.RecordBatch) -> pa.RecordBatch:
    if not any(map(pa.types.is_dictionary, rows.schema.types)):
        return rows
    return pa.record_batch(list(map(decode_values, rows.columns)), rows.schema.names)
