"""Parses and writes settings as YAML, and applies `--set`. Validation comes later."""

import re
from typing import Any

import yaml

from estrata.errors import JobError


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that a column called `no`, `on` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        seen = set()
        for key_node, value_node in node.value:
            key = str(key_node.value)
            if key in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key!r} is set twice", problem_mark=key_node.start_mark
                )
            seen.add(key)
            is_plain = getattr(value_node, "style", "") is None
            if not (is_plain and value_node.value in ("", "~", "null")):
                mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


class _TypedLoader(yaml.SafeLoader):
    """Reads `5e-05` as a number, as YAML 1.2 does, and as Python and tuning services write it."""


class _TypedDumper(yaml.SafeDumper):
    """Quotes any string that `_TypedLoader` would read as a number."""


for _yaml_class in (_TypedLoader, _TypedDumper):
    _yaml_class.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
        list("-+.0123456789"),
    )


def _parse(text: str | bytes, source: str, loader: Any = _TextLoader) -> Any:
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{source}{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise JobError(f"{source} is not YAML text: {error}") from None


def apply_override(settings: dict[str, Any], assignment: str) -> None:
    """Applies one `section.key=value` in place. An empty or null value removes the key."""
    dotted, equals, text = assignment.partition("=")
    if not equals or not dotted:
        raise JobError(f"--set takes section.key=value, not {assignment!r}.")
    *sections, key = dotted.split(".", 2)
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise JobError(f"--set {assignment}: {section} has no keys of its own.")
    if dotted in ("train.epochs", "train.max_steps"):  # The one given last replaces the other.
        settings.pop("epochs", None)
        settings.pop("max_steps", None)
    if text in ("", "null"):
        settings.pop(key, None)
    elif "params" in sections:
        settings[key] = _parse(text, "--set", _TypedLoader)
    else:
        settings[key] = _parse(text, "--set") if text[0] in "[{\"'" else text


def parse_yaml(text: bytes, source: str) -> Any:
    settings = _parse(text, source)
    model = settings.get("model") if isinstance(settings, dict) else None
    if isinstance(model, dict) and "params" in model:
        # model.params has no schema, so parse it again with YAML's own types.
        model["params"] = _parse(text, source, _TypedLoader)["model"]["params"]
    return settings


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_TypedDumper, sort_keys=False, allow_unicode=True)
