"""Finds the changes in a new model version that would break the live version's clients."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estrata.columns import parsing
from estrata.errors import ServingError
from estrata.prediction.examples import Features, parsed_inputs
from estrata.prediction.outputs import OutputSpec
from estrata.prediction.saved_model import SavedModel, read_record
from serving import dry_run
from serving.servable import CLASSIFY, REGRESS

_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def _sources(nodes: Sequence[Any], tensor: str, functions: Mapping[str, Any]) -> set[str]:
    """The names of the nodes and arguments whose values flow into a tensor."""
    by_name = {node.name: node for node in nodes}
    visited, waiting = {tensor}, [tensor]
    while waiting:
        name, *port = waiting.pop().split(":")
        node = by_name.get(name)
        if node is None or node.op in _SHAPE_OPS:
            continue
        inputs = [each for each in node.input if not each.startswith("^")]
        if node.op in _CALL_OPS:
            function = functions[node.attr["f"].func.name]
            output = function.signature.output_arg[int(port[-1]) if port else 0]
            inner = _sources(function.node_def, function.ret[output.name], functions)
            pairs = zip(inputs, function.signature.input_arg, strict=True)
            inputs = [given for given, argument in pairs if argument.name in inner]
        waiting += set(inputs) - visited
        visited.update(inputs)
    return {each.partition(":")[0] for each in visited}


def _constant_outputs(graph_def: Any, signature: Any) -> list[str]:
    """The outputs that depend on no input's values. They may be tiled to the number of rows."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    inputs = {info.name.partition(":")[0] for info in signature.inputs.values()}
    return [
        alias
        for alias, info in sorted(signature.outputs.items())
        if info.name and not inputs & _sources(graph_def.node, info.name, functions)
    ]


class _Interface:
    def __init__(self, path: str) -> None:
        record = read_record(path)
        self.spec = OutputSpec.from_schema(record["schema"]) if record else None
        # The values of outputs that never vary, such as class names, by signature and output.
        self.constants: dict[tuple[str, str], list[Any]] = {}
        with contextlib.closing(SavedModel(path)) as model:
            self.signatures, self.graph_def = model.signatures, model.graph_def()
            for name in sorted(self.signatures.keys() - {parsing.FORMATS_SIGNATURE}):
                with contextlib.suppress(ServingError):  # The clean process has reported it.
                    self._read_constants(model, name)

    def _read_constants(self, model: SavedModel, name: str) -> None:
        if aliases := _constant_outputs(self.graph_def, self.signatures[name]):
            for alias, values in dry_run.answer(model, self.graph_def, name, aliases).items():
                if values.ndim and values.size:
                    self.constants[name, alias] = values.reshape(-1, values.shape[-1])[0].tolist()


def _feature_breaks(before: Features, after: Features) -> Iterator[str]:
    for name, new in after.items():
        old = before.get(name)
        if new.is_required and not (old and old.is_required):
            yield f"now requires the feature {name!r}"
        elif old and (new.dtype != old.dtype or new.size not in (None, old.size)):
            yield f"has another type or shape for the feature {name!r}"


def _describe_change(old: Sequence[Any], new: Sequence[Any]) -> str:
    """Shows two lists from near their first difference."""
    pairs = enumerate(zip(old, new, strict=False))
    start = next((index for index, (a, b) in pairs if a != b), 0) // 5 * 5

    def shown(values: Sequence[Any]) -> str:
        part = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
        return f"{'... ' if start else ''}{part[start : start + 5]}"

    return f"{shown(new)} in place of {shown(old)}"


def _meaning_breaks(before: _Interface, after: _Interface) -> Iterator[str]:
    """Describes outputs that keep their type and shape, but whose positions change meaning."""
    if (old := before.spec) and (new := after.spec):
        if old.labels != new.labels:
            yield f"it predicts the labels {_describe_change(old.labels, new.labels)}"
        elif old.classes != new.classes:
            yield f"it has the classes {_describe_change(old.classes, new.classes)}"
        elif old.class_values.type != new.class_values.type:
            yield f"its classes are {new.class_values.type}, not {old.class_values.type}"
        return
    for (name, alias), old_row in sorted(before.constants.items()):
        new_row = after.constants.get((name, alias), old_row)
        is_comparable = len(new_row) == len(old_row) > 1 and type(new_row[0]) is type(old_row[0])
        if not is_comparable or new_row == old_row:
            continue
        # Numbers may be learnt weights, so they count as labels only if merely reordered.
        if isinstance(old_row[0], bytes) or set(new_row) == set(old_row):
            yield f"{name} lists in {alias!r} {_describe_change(old_row, new_row)}"


def signature_breaks(live: str, candidate: str) -> Iterator[str]:
    """Describes each change that would make a working request fail, or its answer be misread."""
    before, after = _Interface(live), _Interface(candidate)
    yield from _meaning_breaks(before, after)
    for name, old in before.signatures.items():
        if (new := after.signatures.get(name)) is None:
            yield f"the signature {name!r} is gone"
            continue
        if name == parsing.FORMATS_SIGNATURE and before.spec and after.spec:
            continue  # The client takes whichever outputs this signature has.
        if old.method_name in (CLASSIFY, REGRESS) and new.method_name != old.method_name:
            yield f"{name} no longer answers {old.method_name}"
        old_records = parsed_inputs(before.graph_def, old)
        new_records = parsed_inputs(after.graph_def, new)
        for alias in sorted(set(old.inputs) & set(new.inputs)):
            if (alias in old_records) != (alias in new_records):
                yield f"{name} differs in whether {alias!r} is a serialized tf.Example"
            elif alias in old_records:
                for change in _feature_breaks(old_records[alias] or {}, new_records[alias] or {}):
                    yield f"{name} {change}"
        for alias in set(new.inputs) - set(old.inputs):
            yield f"{name} needs the new input {alias!r}"
        for side in ("inputs", "outputs"):
            for alias, info in getattr(old, side).items():
                new_info = getattr(new, side).get(alias)
                if new_info is None:
                    yield f"{name} has lost the {side[:-1]} {alias!r}"
                elif (new_info.dtype, new_info.tensor_shape) != (info.dtype, info.tensor_shape):
                    yield f"{name} has another type or shape for {alias!r}"


def require_same_interface(live: str, candidate: str) -> None:
    if breaks := list(signature_breaks(live, candidate)):
        raise ServingError(
            f"The model would break the clients of {live}: {'; '.join(breaks[:5])}. Add "
            "--allow-signature-change to push it anyway."
        )
