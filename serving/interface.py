"""What a new version would change for the clients of the live one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from estrata.columns import spelling
from estrata.errors import ServingError
from estrata.prediction.examples import Features, parsed_inputs
from estrata.prediction.outputs import OutputSpec
from estrata.prediction.saved_model import SavedModel, read_record
from serving import trial
from serving.constant_outputs import constant_outputs
from serving.servable import CLASSIFY, REGRESS


class _Interface(NamedTuple):
    signatures: dict[str, Any]
    graph_def: Any
    spec: OutputSpec | None
    # By signature and output, the values that it lists whatever the request, such as classes.
    constants: dict[tuple[str, str], list[Any]]


def _constant_values(
    model: SavedModel, graph_def: Any
) -> Iterator[tuple[tuple[str, str], list[Any]]]:
    for name, signature in model.signatures.items():
        if name == spelling.SIGNATURE or not (aliases := constant_outputs(graph_def, signature)):
            continue
        with contextlib.suppress(ServingError):  # The clean process has reported it.
            for alias, values in trial.answer(model, graph_def, name, aliases).items():
                if values.ndim and values.size:
                    row = values.reshape(-1, values.shape[-1])[0].tolist()
                    yield (name, alias), row


def _interface(path: str) -> _Interface:
    record = read_record(path)
    spec = OutputSpec.from_schema(record["schema"]) if record else None
    with contextlib.closing(SavedModel(path)) as model:
        graph_def = model.graph_def()
        return _Interface(
            model.signatures, graph_def, spec, dict(_constant_values(model, graph_def))
        )


def _feature_breaks(before: Features, after: Features) -> Iterator[str]:
    for name, new in after.items():
        old = before.get(name)
        if new.is_required and not (old and old.is_required):
            yield f"now requires the feature {name!r}"
        elif old and (new.dtype != old.dtype or new.size not in (None, old.size)):
            yield f"has another type or shape for the feature {name!r}"


def _change(old: Sequence[Any], new: Sequence[Any]) -> str:
    """Shows two lists from near their first difference."""
    pairs = enumerate(zip(old, new, strict=False))
    start = next((place for place, (a, b) in pairs if a != b), 0) // 5 * 5

    def shown(values: Sequence[Any]) -> str:
        part = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
        return f"{'... ' if start else ''}{part[start : start + 5]}"

    return f"{shown(new)} in place of {shown(old)}"


def _meaning_breaks(before: _Interface, after: _Interface) -> Iterator[str]:
    """Describes outputs that keep their type and shape, but whose positions change meaning."""
    if (old := before.spec) and (new := after.spec):
        if old.labels != new.labels:
            yield f"it predicts the labels {_change(old.labels, new.labels)}"
        elif old.classes != new.classes:
            yield f"it has the classes {_change(old.classes, new.classes)}"
        elif old.class_values.type != new.class_values.type:
            yield f"its classes are {new.class_values.type}, not {old.class_values.type}"
        return
    for (name, alias), was in sorted(before.constants.items()):
        now = after.constants.get((name, alias), was)
        if len(was) < 2 or len(now) != len(was) or now == was or type(now[0]) is not type(was[0]):
            continue
        # Numbers may be learnt, so only the same ones in another order are sure to be labels.
        if isinstance(was[0], bytes) or set(now) == set(was):
            yield f"{name} lists in {alias!r} {_change(was, now)}"


def signature_breaks(live: str, candidate: str) -> Iterator[str]:
    """What would make a request that works today fail, or get another kind of answer."""
    before, after = _interface(live), _interface(candidate)
    yield from _meaning_breaks(before, after)
    for name, old in before.signatures.items():
        if (new := after.signatures.get(name)) is None:
            yield f"the signature {name!r} is gone"
            continue
        if name == spelling.SIGNATURE and before.spec and after.spec:
            continue  # The client takes whichever of its outputs there are.
        if old.method_name in (CLASSIFY, REGRESS) and new.method_name != old.method_name:
            yield f"{name} no longer answers {old.method_name}"
        parsed, parses = parsed_inputs(before.graph_def, old), parsed_inputs(after.graph_def, new)
        for alias in sorted(set(old.inputs) & set(new.inputs)):
            if (alias in parsed) != (alias in parses):
                yield f"{name} differs in whether {alias!r} is a serialized tf.Example"
            elif alias in parsed:
                for change in _feature_breaks(parsed[alias] or {}, parses[alias] or {}):
                    yield f"{name} {change}"
        for alias in set(new.inputs) - set(old.inputs):
            yield f"{name} needs the new input {alias!r}"
        for side in ("inputs", "outputs"):
            for alias, info in getattr(old, side).items():
                found = getattr(new, side).get(alias)
                if found is None:
                    yield f"{name} has lost the {side[:-1]} {alias!r}"
                elif (found.dtype, found.tensor_shape) != (info.dtype, info.tensor_shape):
                    yield f"{name} has another type or shape for {alias!r}"


def require_same_interface(live: str, candidate: str) -> None:
    if breaks := list(signature_breaks(live, candidate)):
        raise ServingError(
            f"The model would break the clients of {live}: {'; '.join(breaks[:5])}. Add "
            "--allow-signature-change to push it anyway."
        )
