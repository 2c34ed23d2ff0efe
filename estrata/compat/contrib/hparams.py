"""`HParams`: named hyperparameters, each of which keeps the type of its first value."""

import json
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

_ASSIGNMENT = re.compile(
    r"(?P<name>[a-zA-Z][\w.]*)(?:\[\s*(?P<index>\d+)\s*\])?\s*=\s*"
    r"(?:\[(?P<items>[^\]]*)\]|(?P<item>[^,\[]*))(?:$|,\s*)"
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


def _assignments(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while position < len(text):
        if not (match := _ASSIGNMENT.match(text, position)):
            raise ValueError(f"Expected name=value or name=[values] at {text[position:]!r}.")
        position = match.end()
        yield match


def _from_text(name: str, cls: type, text: str) -> Any:
    try:
        if cls is bool:
            return _BOOLEANS[text] if text in _BOOLEANS else bool(int(text))
        return cls(text)
    except ValueError:
        raise ValueError(f"Hyperparameter {name} takes {cls.__name__}, not {text!r}.") from None


def parse_values(
    values: str, type_map: Mapping[str, type], ignore_unknown: bool = False
) -> dict[str, Any]:
    """Reads `a=1,b=[2,3],c[4]=5` as `{"a": 1, "b": [2, 3], "c": {4: 5}}`."""
    parsed: dict[str, Any] = {}
    for match in _assignments(values):
        name, index, items, item = match.group("name", "index", "items", "item")
        if name not in type_map:
            if ignore_unknown:
                continue
            raise ValueError(f"Unknown hyperparameter {name}. There are {sorted(type_map)}.")
        if items is None:
            value = _from_text(name, type_map[name], item)
        elif index is None:
            texts = re.findall("[^ ,]+", items)
            value = [_from_text(name, type_map[name], text) for text in texts]
        else:
            raise ValueError(f"{name}[{index}] takes one value, not a list.")
        target = parsed if index is None else parsed.setdefault(name, {})
        key: Any = name if index is None else int(index)
        if not isinstance(target, dict) or key in target:
            raise ValueError(f"Hyperparameter {name} is set twice in {values!r}.")
        target[key] = value
    return parsed


def _convert(name: str, cls: type, value: Any) -> Any:
    """Converts `value` if that keeps its meaning, as from int to float. Otherwise raises."""
    if type(value) is cls or cls is type(None):
        return value
    families: tuple[Any, ...] = ((str, bytes), bool, numbers.Integral, numbers.Number)
    leaves_family = any(issubclass(cls, each) and not isinstance(value, each) for each in families)
    if leaves_family or isinstance(value, bool):
        raise ValueError(f"Hyperparameter {name} takes {cls.__name__}, not {value!r}.")
    return cls(value)


class HParams:
    """Each hyperparameter is an attribute.

    Example:
        >>> HParams(rate=0.1, units=[8]).parse("rate=1,units=[4,2]").values()
        {'rate': 1.0, 'units': [4, 2]}
    """

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def:
            raise ValueError("HParams takes no HParamDef. Give keywords, as in HParams(**values).")
        # Maps a name to (type, is_list). Programs read this attribute, so it keeps 1.15's name.
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"The name {name} is taken. To change its value, use set_hparam.")
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise ValueError(f"Hyperparameter {name} is an empty list, which has no type.")
        self._hparam_types[name] = (type(value[0] if is_list else value), is_list)
        setattr(self, name, value)

    def _check_value(self, name: str, value: Any) -> Any:
        cls, is_list = self._hparam_types[name]
        if isinstance(value, list) != is_list:
            wanted = "a list" if is_list else "one value"
            raise ValueError(f"Hyperparameter {name} takes {wanted}, not {value!r}.")
        if is_list:
            return [_convert(name, cls, item) for item in value]
        return _convert(name, cls, value)

    def set_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, self._check_value(name, value))

    def del_hparam(self, name: str) -> None:
        if self._hparam_types.pop(name, None):
            delattr(self, name)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> "HParams":
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> "HParams":
        return self.override_from_dict(values_map)

    def parse(self, values: str) -> "HParams":
        value_types = {name: cls for name, (cls, _) in self._hparam_types.items()}
        return self.override_from_dict(parse_values(values, value_types))

    def parse_json(self, values_json: str) -> "HParams":
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        if default is not None:
            self._check_value(key, default)
        return getattr(self, key)

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"
