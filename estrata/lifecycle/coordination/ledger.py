"""The ledger: a run's stored state, as small JSON files in `<model_dir>/.estrata`.

It records each trainer's input position, the evaluations, the exports, the "ending" (where and why
training stopped) and the final exports (what each exporter made of the final checkpoint).
"""

import base64
import dataclasses
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from estrata import storage
from estrata.lifecycle.coordination import identities

FOLDER = ".estrata"
_INPUT = ":input"  # A key beside an evaluation's metrics, for the identity of its input.


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a call's training ended. `checkpoint` is relative to the model folder.

    `call` is the number of earlier calls in the process. `inputs` has the identity of each
    trainer's input, and is empty for a call of `train`. 0.1.0 stored neither, hence the defaults.
    """

    global_step: int
    checkpoint: str
    reason: str
    max_steps: int | None
    time: int = dataclasses.field(default_factory=lambda: int(time.time()))
    checkpoint_bytes: int | None = None
    call: int = 0
    inputs: list[str] | None = None


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    array = np.asarray(value)
    if array.dtype.kind in "OS":
        return {"items": [_encode(item) for item in array]}
    return {"dtype": array.dtype.name, "value": array.tolist()}


def _decode(stored: dict[str, Any]) -> Any:
    if "bytes" in stored:
        return base64.b64decode(stored["bytes"])
    if "items" in stored:
        return np.array([_decode(item) for item in stored["items"]], dtype=object)
    return np.array(stored["value"], dtype=stored["dtype"])[()]


def encode_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in metrics.items()}


def decode_metrics(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _decode(value) for name, value in stored.items() if name != _INPUT}


def _evaluations_folder(name: str | None) -> tuple[str, ...]:
    return ("evaluations", f"eval_{quote(name, safe='')}") if name else ("evaluations",)


def _exports_folder(exporter: str) -> tuple[str, ...]:
    return "exports", quote(exporter, safe="")


def _is_dict_of(value: Any, value_type: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, value_type) for item in value.values())


# A check for each folder, so that a stray file with a record's name is ignored.
_IS_RECORD: dict[str, Callable[[Any], bool]] = {
    "positions": lambda value: isinstance(value, list) and set(map(type, value)) == {int},
    "calls": lambda value: isinstance(value, dict) and {"call", "checkpoint"} <= value.keys(),
    "evaluations": lambda value: _is_dict_of(value, dict) and "global_step" in value,
    "exports": lambda value: _is_dict_of(value, str) and "".join(value.values()).isdigit(),
    "concluded": lambda value: _is_dict_of(value, str | None) and bool(value),
}


class Ledger:
    def __init__(self, model_dir: str) -> None:
        self.model_dir = model_dir
        self._known_records: set[str] = set()

    def path(self, *parts: str) -> str:
        return os.path.join(self.model_dir, FOLDER, *parts)

    def _read(self, step: int, *folder: str) -> Any:
        stored = storage.read_json(self.path(*folder, f"{step}.json"))
        return stored if _IS_RECORD[folder[0]](stored) else None

    def _steps(self, *folder: str) -> list[int]:
        steps = []
        for name in storage.list_folder(self.path(*folder)):
            if match := re.fullmatch(r"(0|[1-9][0-9]*)\.json", name):
                path = self.path(*folder, name)
                if path in self._known_records or self._read(int(match[1]), *folder):
                    self._known_records.add(path)
                    steps.append(int(match[1]))
        return sorted(steps)

    def ending(self) -> Ending | None:
        stored = storage.read_json(self.path("ending.json"))
        return Ending(**stored) if stored else None

    def record_ending(self, ending: Ending) -> None:
        storage.write_json(self.path("ending.json"), dataclasses.asdict(ending))

    def earlier_ending(self, call: int) -> Ending | None:
        """The archived ending of a call, once a later call has trained further."""
        stored = self._read(call, "calls")
        return Ending(**stored) if stored else None

    def reopen(self, global_step: int, call: int = 0) -> None:
        """Prepares to resume from a step: archives the ending, and removes later records."""
        if (last := self.ending()) and last.call < call and last.inputs != []:
            storage.write_json(self.path("calls", f"{last.call}.json"), dataclasses.asdict(last))
        for number in self._steps("calls"):
            earlier = self.earlier_ending(number)
            if earlier and (number >= call or earlier.global_step > global_step):
                storage.remove(self.path("calls", f"{number}.json"))
        for name in self.evaluation_names():
            self._remove_after(global_step, *_evaluations_folder(name))
        self._remove_after(global_step, "positions")
        self._remove_after(global_step - 1, "concluded")
        for exporter in storage.list_folder(self.path("exports")):
            self._remove_after(global_step, "exports", exporter)
        storage.remove_file(self.path("ending.json"))

    def _remove_after(self, global_step: int, *folder: str) -> None:
        for step in self._steps(*folder):
            if step > global_step:
                storage.remove(self.path(*folder, f"{step}.json"))

    def progress(self) -> dict[str, Any] | None:
        """The chief's latest report of its progress, for display."""
        return storage.read_json(self.path("progress.json")) or None

    def record_progress(self, progress: Mapping[str, Any]) -> None:
        storage.write_json(self.path("progress.json"), progress)

    def position_steps(self) -> list[int]:
        """The steps at which positions were recorded: before each attempt and each save."""
        return self._steps("positions")

    def positions(self, global_step: int) -> tuple[int, list[int]]:
        """The last recorded step up to this one, and the batches each trainer had read by then."""
        step = max((s for s in self._steps("positions") if s <= global_step), default=0)
        return step, self._read(step, "positions") or []

    def record_positions(self, global_step: int, positions: list[int]) -> None:
        storage.write_json(self.path("positions", f"{global_step}.json"), positions)

    def positions_match_input(self, identify: Callable[[], str], global_step: int) -> bool:
        """Whether the positions recorded at a step are positions in the current input.

        After an interrupted call it is enough that the input's digest is unchanged. After a
        finished call the input must be provably the same.
        """
        stored = storage.read_json(self.path("input.json")) or {}
        if stored.get("since", 0) > global_step:
            return False
        has_ended = self.ending() is not None
        # Backward compatibility: 0.2.0 stored a digest under "input", and 0.1.0 stored none.
        if "identity" not in stored:
            return not has_ended or stored.get("input", identify()) == identify()
        part = identities.training_part if has_ended else identities.digest_part
        return part(stored["identity"]) == part(identify())

    def input_since(self) -> int:
        """The global step at which the input last started from its first row."""
        return int((storage.read_json(self.path("input.json")) or {}).get("since", 0))

    def record_input(self, identity: str, since: int) -> None:
        storage.write_json(self.path("input.json"), {"identity": identity, "since": since})

    def drop_positions_before(self, global_step: int, saved_steps: Collection[int]) -> None:
        for step in self._steps("positions"):
            if step < global_step and step not in saved_steps:
                storage.remove(self.path("positions", f"{step}.json"))

    def evaluation_names(self) -> list[str | None]:
        """The names of the `EvalSpec`s that have a recorded evaluation."""
        folders = storage.list_folder(self.path("evaluations"))
        named = [unquote(name.removeprefix("eval_")) for name in folders if name[:5] == "eval_"]
        return [name for name in (None, *named) if self.evaluated_steps(name)]

    def evaluated_steps(self, name: str | None = None) -> list[int]:
        return self._steps(*_evaluations_folder(name))

    def evaluation(self, global_step: int, name: str | None = None) -> dict[str, Any] | None:
        stored = self._read(global_step, *_evaluations_folder(name))
        return stored and decode_metrics(stored)

    def evaluated_input(self, global_step: int, name: str | None) -> str | None:
        """The identity of the evaluated input: None with no record, "" for a record of 0.1.0."""
        stored = self._read(global_step, *_evaluations_folder(name))
        return stored and stored.get(_INPUT, {}).get("identity", "")

    def record_evaluation(
        self,
        global_step: int,
        metrics: Mapping[str, Any],
        name: str | None = None,
        identity: str | None = None,
    ) -> None:
        encoded = encode_metrics(metrics)
        encoded[_INPUT] = {"identity": identity}
        storage.write_json(self.path(*_evaluations_folder(name), f"{global_step}.json"), encoded)

    def forget_evaluation(self, global_step: int, name: str | None) -> None:
        storage.remove(self.path(*_evaluations_folder(name), f"{global_step}.json"))

    def exported_steps(self, exporter: str) -> list[int]:
        return self._steps(*_exports_folder(exporter))

    def exports(self, exporter: str, global_step: int) -> dict[str, str]:
        """The version number of an exporter's export of a checkpoint, by base folder."""
        return self._read(global_step, *_exports_folder(exporter)) or {}

    def record_exports(self, exporter: str, global_step: int, versions: dict[str, str]) -> None:
        storage.write_json(self.path(*_exports_folder(exporter), f"{global_step}.json"), versions)

    def forget_exports(self, exporter: str, global_step: int) -> None:
        storage.remove(self.path(*_exports_folder(exporter), f"{global_step}.json"))

    def export_contents(self, exporter: str) -> dict[str, dict[str, int]]:
        """The size of each file in an exporter's newest exports, by folder."""
        stored = storage.read_json(self.path(*_exports_folder(exporter), "contents.json"))
        return stored if _is_dict_of(stored, dict) else {}

    def record_export_contents(self, exporter: str, contents: dict[str, dict[str, int]]) -> None:
        storage.write_json(self.path(*_exports_folder(exporter), "contents.json"), contents)

    def final_exports(self, global_step: int) -> dict[str, Any]:
        """The result of each exporter that has seen the final checkpoint."""
        return self._read(global_step, "concluded") or {}

    def record_final_exports(self, global_step: int, results: dict[str, Any]) -> None:
        storage.write_json(self.path("concluded", f"{global_step}.json"), results)
