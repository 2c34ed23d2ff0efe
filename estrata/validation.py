"""Settings and stored records that are checked when they are made, and never change."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class FrozenModel(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


def one_of(names: Collection[str], name: Any) -> str:
    """For a validator, of a name in a table."""
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"it must be one of {', '.join(names)}, not {name!r}")
    return name
