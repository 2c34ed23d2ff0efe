"""Pydantic helpers for settings and stored records."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

# One name or a list of names.
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class FrozenModel(BaseModel):
    """An immutable record that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


def one_of(names: Collection[str], name: Any) -> str:
    """Returns `name` if it is among `names`. Otherwise raises the error that pydantic expects."""
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"it must be one of {', '.join(names)}, not {name!r}")
    return name
