"""The columns of a table, and how its files are read. `estrata run` saves these in exports."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pydantic

from estrata.columns.column import CODES
from estrata.columns.kinds import AnyColumn, Column
from estrata.columns.parsing import CellFormat
from estrata.data.options import ReadOptions
from estrata.validation import FrozenModel


class TableSchema(FrozenModel):
    features: tuple[AnyColumn, ...]
    labels: tuple[AnyColumn, ...]
    key: AnyColumn | None = None
    weight: AnyColumn | None = None
    extras: tuple[AnyColumn, ...] = ()  # Columns to slice or split by that are not features.
    read_options: ReadOptions = ReadOptions()
    label_map: dict[str, str] = {}

    @staticmethod
    def from_job_schema(stored: Mapping[str, Any]) -> "TableSchema":
        """Builds the schema from a job's stored JSON, ignoring fields that only training needs."""
        return TableSchema(**{n: stored[n] for n in TableSchema.model_fields if n in stored})

    @pydantic.field_validator("key")
    @classmethod
    def _marked_as_key(cls, key: Column | None) -> Column | None:
        return key and key.model_copy(update={"is_key": True})

    @property
    def value_maps(self) -> dict[str, dict[str, str]]:
        """Maps each label's name to `label_map`, which is the layout that `reader.Table` takes."""
        return {label.name: self.label_map for label in self.labels}

    @property
    def formats(self) -> dict[str, CellFormat]:
        return {column.name: column.cell_format for column in self.features if column.cell_format}

    @property
    def list_names(self) -> list[str]:
        """The features that a client must turn from lists into text."""
        return [column.name for column in self.features if column.takes_lists]

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.features, *self.labels, *filter(None, [self.key, self.weight]), *self.extras)

    @property
    def cells_per_row(self) -> int:
        """The values per row. Omits `extras`, so that a slice column cannot change training."""
        return sum(column.size for column in self.columns) - len(self.extras)

    def named(self, names: Sequence[str]) -> list[Column]:
        columns = {column.name: column for column in self.columns}
        return [columns[name] for name in names]

    @property
    def categorical_text(self) -> set[str]:
        """The text features to read dictionary-encoded, so each distinct value is encoded once."""
        return {c.name for c in self.in_form(CODES) if c.arrow_type == pa.string()}

    def in_form(self, form: str) -> list[Column]:
        return [column for column in self.features if column.form == form]
