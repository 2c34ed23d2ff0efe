"""The Arrow files that hold a job's labelled rows while it is prepared."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.arrow import decoded
from estrata.data.arrow_files import read_arrow
from estrata.data.reserved import ROW_ID
from trainer.data.splitting.sides import Placed


class Part(NamedTuple):
    """One file of labelled rows.

    Attributes:
        first_row: The `ROW_ID` of its first row. Ids run on from one part to the next.
        origins: For each input file with rows here, the index of the first of them, and that row's
            position in the input file. Positions start at the hash of a file's first row.
    """

    path: str
    first_row: int
    rows: int
    origins: tuple[tuple[int, int], ...] = ((0, 0),)

    def coded(self) -> pa.RecordBatch:
        """Reads the rows, with `ROW_ID`. For speed, text may stay dictionary-encoded."""
        row_ids = np.arange(self.first_row, self.first_row + self.rows)
        return read_arrow(self.path).append_column(ROW_ID, pa.array(row_ids))

    def numbered(self, mask: NDArray[np.bool_] | None = None) -> pa.RecordBatch:
        """Reads the rows, or those that `mask` selects, with `ROW_ID`."""
        rows = self.coded()
        return uncoded(rows if mask is None else rows.filter(mask))

    def placed(self, rows: pa.RecordBatch) -> Placed:
        """Pairs some of this part's rows with their positions in their input files."""
        offsets = (rows.column(ROW_ID).to_numpy() - self.first_row).view(np.uint64)
        starts, positions = np.array(self.origins, np.uint64).T
        files = np.searchsorted(starts, offsets, "right") - 1 if len(starts) > 1 else 0
        return Placed(rows, offsets + (positions - starts)[files])


def uncoded(rows: pa.RecordBatch) -> pa.RecordBatch:
    if not any(map(pa.types.is_dictionary, rows.schema.types)):
        return rows
    return pa.record_batch(list(map(decoded, rows.columns)), rows.schema.names)
