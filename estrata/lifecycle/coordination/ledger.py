"""What a job has done so far: durable facts in `<model_dir>/.estrata`, one small file each."""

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
# Names a file in which the chief tells an engine where the ledger is.
MODEL_DIR_FILE = "ESTRATA_MODEL_DIR_NOTE"
_INPUT = ":input"  # Stands among an evaluation's metrics, and says what was evaluated.


@dataclasses.dataclass(frozen=True)
class Ending:
    """How training ended. `checkpoint` is relative to the model folder.

    `call` counts the calls that the process had made before, and `inputs` identifies what each
    trainer read. Release 0.1.0 recorded neither. A call of `train` lists no inputs.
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


def _evaluations(name: str | None) -> tuple[str, ...]:
    return ("evaluations", f"eval_{quote(name, safe='')}") if name else ("evaluations",)


def _holds(value: Any, kind: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, kind) for item in value.values())


# What tells a record from a stray file with a record's name.
_IS_RECORD: dict[str, Callable[[Any], bool]] = {
    "positions": lambda value: isinstance(value, list) and set(map(type, value)) == {int},
    "calls": lambda value: isinstance(value, dict) and {"call", "checkpoint"} <= value.keys(),
    "evaluations": lambda value: _holds(value, dict) and "global_step" in value,
    "exports": lambda value: _holds(value, str) and "".join(value.values()).isdigit(),
    "concluded": lambda value: _holds(value, str | None) and bool(value),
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
            if found := re.fullmatch(r"(0|[1-9][0-9]*)\.json", name):
                path = self.path(*folder, name)
                if path in self._known_records or self._read(int(found[1]), *folder):
                    self._known_records.add(path)
                    steps.append(int(found[1]))
        return sorted(steps)

    def ending(self) -> Ending | None:
        stored = storage.read_json(self.path("ending.json"))
        return Ending(**stored) if stored else None

    def record_ending(self, ending: Ending) -> None:
        storage.write_json(self.path("ending.json"), dataclasses.asdict(ending))

    def open_call(self) -> dict[str, Any] | None:
        """What a cluster's chief noted as it began its call, unless that returned or failed."""
        return storage.read_json(self.path("open-call.json")) or None

    def record_open_call(self, note: Mapping[str, Any]) -> None:
        storage.write_json(self.path("open-call.json"), note)

    def close_call(self) -> None:
        storage.remove_file(self.path("open-call.json"))

    def earlier_ending(self, call: int) -> Ending | None:
        """The ending of a call that a later call has trained on from."""
        stored = self._read(call, "calls")
        return Ending(**stored) if stored else None

    def _keep_earlier_calls(self, global_step: int, call: int) -> None:
        if (last := self.ending()) and last.call < call and last.inputs != []:
            storage.write_json(self.path("calls", f"{last.call}.json"), dataclasses.asdict(last))
        for number in self._steps("calls"):
            earlier = self.earlier_ending(number)
            if earlier and (number >= call or earlier.global_step > global_step):
                storage.remove(self.path("calls", f"{number}.json"))

    def reopen(self, global_step: int, call: int = 0) -> None:
        """Readies the job to train on from a step, and drops facts about later or lost ones."""
        self._keep_earlier_calls(global_step, call)
        for name in self.evaluation_names():
            for step in self.evaluated_steps(name):
                if step > global_step:
                    self.forget_evaluation(step, name)
        for folder in ("positions", "concluded"):
            for step in self._steps(folder):
                if step > global_step or (folder == "concluded" and step == global_step):
                    storage.remove(self.path(folder, f"{step}.json"))
        for exporter in storage.list_folder(self.path("exports")):
            for step in self._steps("exports", exporter):
                if step > global_step:
                    storage.remove(self.path("exports", exporter, f"{step}.json"))
        storage.remove_file(self.path("ending.json"))

    def progress(self) -> dict[str, Any] | None:
        """What the trainer last said about its progress, for whoever is watching."""
        return storage.read_json(self.path("progress.json")) or None

    def record_progress(self, progress: Mapping[str, Any]) -> None:
        storage.write_json(self.path("progress.json"), progress)

    def position_steps(self) -> list[int]:
        """The steps that have positions, which are noted before each attempt and each save."""
        return self._steps("positions")

    def positions(self, global_step: int) -> tuple[int, list[int]]:
        """The last step, up to this one, at which each trainer's count of batches was noted."""
        step = max((s for s in self._steps("positions") if s <= global_step), default=0)
        return step, self._read(step, "positions") or []

    def record_positions(self, global_step: int, positions: list[int]) -> None:
        storage.write_json(self.path("positions", f"{global_step}.json"), positions)

    def positions_are_in(self, identify: Callable[[], str], global_step: int) -> bool:
        """Whether the positions at a step count this input.

        A call that was cut short goes on in an input that looks the same. One that ended is gone
        on from only in an input that is shown to be the same.
        """
        stored = storage.read_json(self.path("input.json")) or {}
        if stored.get("since", 0) > global_step:
            return False
        has_ended = self.ending() is not None
        if "identity" not in stored:  # Release 0.2.0 noted another digest, and 0.1.0 none.
            return not has_ended or stored.get("input", identify()) == identify()
        part = identities.training_part if has_ended else identities.digest_part
        return part(stored["identity"]) == part(identify())

    def input_since(self) -> int:
        """The step at which the input last began at its first row."""
        return int((storage.read_json(self.path("input.json")) or {}).get("since", 0))

    def record_input(self, identity: str, since: int) -> None:
        storage.write_json(self.path("input.json"), {"identity": identity, "since": since})

    def drop_positions_before(self, global_step: int, kept: Collection[int]) -> None:
        for step in self._steps("positions"):
            if step < global_step and step not in kept:
                storage.remove(self.path("positions", f"{step}.json"))

    def evaluation_names(self) -> list[str | None]:
        """Of the `EvalSpec`s that have a record."""
        folders = storage.list_folder(self.path("evaluations"))
        named = [unquote(name.removeprefix("eval_")) for name in folders if name[:5] == "eval_"]
        return [name for name in (None, *named) if self.evaluated_steps(name)]

    def evaluated_steps(self, name: str | None = None) -> list[int]:
        return self._steps(*_evaluations(name))

    def evaluation(self, global_step: int, name: str | None = None) -> dict[str, Any] | None:
        stored = self._read(global_step, *_evaluations(name))
        return stored and decode_metrics(stored)

    def evaluated_input(self, global_step: int, name: str | None) -> str | None:
        """None if there is no record. One of release 0.1.0 names no input, so it matches none."""
        stored = self._read(global_step, *_evaluations(name))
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
        storage.write_json(self.path(*_evaluations(name), f"{global_step}.json"), encoded)

    def forget_evaluation(self, global_step: int, name: str | None) -> None:
        storage.remove(self.path(*_evaluations(name), f"{global_step}.json"))

    def exported_steps(self, exporter: str) -> list[int]:
        return self._steps("exports", quote(exporter, safe=""))

    def _exports_path(self, exporter: str, global_step: int) -> str:
        return self.path("exports", quote(exporter, safe=""), f"{global_step}.json")

    def exports(self, exporter: str, global_step: int) -> dict[str, str]:
        """The version that an exporter gave, or is giving, to a checkpoint, by base folder."""
        return self._read(global_step, "exports", quote(exporter, safe="")) or {}

    def record_exports(self, exporter: str, global_step: int, versions: dict[str, str]) -> None:
        storage.write_json(self._exports_path(exporter, global_step), versions)

    def forget_exports(self, exporter: str, global_step: int) -> None:
        storage.remove(self._exports_path(exporter, global_step))

    def _contents_path(self, exporter: str) -> str:
        return self.path("exports", quote(exporter, safe=""), "contents.json")

    def export_contents(self, exporter: str) -> dict[str, dict[str, int]]:
        """The size of each file in an exporter's newest exports, by folder."""
        stored = storage.read_json(self._contents_path(exporter))
        return stored if _holds(stored, dict) else {}

    def record_export_contents(self, exporter: str, contents: dict[str, dict[str, int]]) -> None:
        storage.write_json(self._contents_path(exporter), contents)

    def conclusion(self, global_step: int) -> dict[str, Any]:
        """The result of each exporter that has seen the final checkpoint."""
        return self._read(global_step, "concluded") or {}

    def record_conclusion(self, global_step: int, results: dict[str, Any]) -> None:
        storage.write_json(self.path("concluded", f"{global_step}.json"), results)
