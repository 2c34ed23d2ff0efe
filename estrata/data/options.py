"""The options for reading a file."""

import codecs
from typing import Literal

import pydantic
from pydantic import Field

from estrata.validation import FrozenModel, Names


class ReadOptions(FrozenModel):
    """Parsing settings that a file does not declare, such as a CSV file's delimiter."""

    columns: Names = ()
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    missing: Names = ()

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is not a known encoding") from None
