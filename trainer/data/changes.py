"""Records of how a job differs from the one that a folder holds. `str` words each for the user."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class SettingChange:
    """A setting, by its dotted key. None stands for its default value."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("the default" if v is None else repr(v) for v in (self.old, self.new))
        return f"{self.key} was {old} and is now {new}"


@dataclasses.dataclass(frozen=True)
class FileChange:
    old_path: str
    new_path: str

    def __str__(self) -> str:
        if os.path.basename(self.old_path) == os.path.basename(self.new_path):
            return f"{self.new_path} has changed"
        return f"{self.new_path} has replaced {self.old_path}"


@dataclasses.dataclass(frozen=True)
class OtherChange:
    """A change that always rules out keeping the model, such as a damaged file."""

    reason: str

    def __str__(self) -> str:
        return self.reason


Change = SettingChange | FileChange | OtherChange


def changed_settings(old: Any, new: Any, key: str = "") -> list[Change]:
    """Compares two nested dictionaries of settings."""
    if not all(isinstance(value, dict | None) for value in (old, new)):
        return [SettingChange(key, old, new)] if old != new else []
    old, new, changes = old or {}, new or {}, []
    for name in dict.fromkeys([*old, *new]):
        changes += changed_settings(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    return changes


def _is_to(change: Change, keys: Collection[str]) -> bool:
    if not isinstance(change, SettingChange):
        return False
    return any(change.key == key or change.key.startswith(f"{key}.") for key in keys)


def includes(changes: Iterable[Change], keys: Collection[str]) -> bool:
    """Whether any change is to one of these settings, or to a setting under one."""
    return any(_is_to(change, keys) for change in changes)


def excluding(changes: Iterable[Change], keys: Collection[str]) -> list[Change]:
    """The changes that are not to these settings, or to settings under them."""
    return [change for change in changes if not _is_to(change, keys)]


def describe(changes: Sequence[Change]) -> str:
    """The first five changes, as part of a sentence."""
    return "; ".join(map(str, changes[:5]))
