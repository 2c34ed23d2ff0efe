"""Formats whose records can be located, fetched and written again unchanged, as a sample's are."""

import abc
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.data.files.formats import Format, Split
from estrata.data.files.magic_bytes import compress

Positions: TypeAlias = NDArray[np.int64]
RECORD = "__record__"  # The column that holds whole records as bytes.


class LocatedRecords(NamedTuple):
    """Some columns of consecutive records, and where each record is in its file."""

    columns: dict[str, pa.Array]
    starts: Positions
    lengths: Positions


class Copyable(Format):
    @property
    def stored_names(self) -> list[str]:
        """The columns that `locate` can give. Those of partition folders are not in the records."""
        return [name for name in self.own_names if name and name not in self.objects]

    @property
    def suffix(self) -> str:
        """Such as `.csv.gz`, without a shard's number."""
        name = re.sub(r"-\d+-of-\d+", "", os.path.basename(self.path))
        return re.findall(r"(?:\.[A-Za-z]\w*){0,2}$", name)[0]

    @property
    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """What must be equal in two files for their records to go into one."""

    @abc.abstractmethod
    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        """Reads the named columns, and each record's position. Leaves out an unreadable column."""

    @abc.abstractmethod
    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        """The records at these positions, which must be in ascending order."""

    @abc.abstractmethod
    def write(self, path: str, records: pa.Table) -> None:
        """Writes records from `fetch` to a new file of this format."""

    def _write_compressed(self, path: str, data: bytes) -> None:
        storage.write_bytes(path, compress(data, self.compression, os.path.basename(path)))


def record_table(records: list[bytes]) -> pa.Table:
    return pa.table({RECORD: pa.array(records, pa.large_binary())})
