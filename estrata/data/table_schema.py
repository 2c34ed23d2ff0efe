"""The columns of a table, and how its files are read. A job's export records these."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pydantic

from estrata.columns.column import CODES
from estrata.columns.kinds import AnyColumn, Column
from estrata.columns.spelling import Spelling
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
        """Takes a job's schema as JSON, and leaves out what only training needs."""
        return TableSchema(**{n: stored[n] for n in TableSchema.model_fields if n in stored})

    @pydantic.field_validator("key")
    @classmethod
    def _marked_as_key(cls, key: Column | None) -> Column | None:
        return key and key.model_copy(update={"is_key": True})

    @property
    def value_maps(self) -> dict[str, dict[str, str]]:
        """`label_map` for each label, as `reader.Table` takes it."""
        return {label.name: self.label_map for label in self.labels}

    @property
    def spellings(self) -> dict[str, Spelling]:
        return {column.name: column.spelling for column in self.features if column.spelling}

    @property
    def list_names(self) -> list[str]:
        """The features that a client must turn from lists into text."""
        return [column.name for column in self.features if column.takes_lists]

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.features, *self.labels, *filter(None, [self.key, self.weight]), *self.extras)

    @property
    def cells_per_row(self) -> int:
        """Without slice columns, which must have no say in how the model is trained."""
        return sum(column.size for column in self.columns) - len(self.extras)

    def named(self, names: Sequence[str]) -> list[Column]:
        columns = {column.name: column for column in self.columns}
        return [columns[name] for name in names]

    @property
    def coded_text(self) -> set[str]:
        """The features whose text is looked up, which is quickest once for each distinct value."""
        return {c.name for c in self.in_form(CODES) if c.arrow_type == pa.string()}

    def in_form(self, form: str) -> list[Column]:
        return [column for column in self.features if column.form == form]
