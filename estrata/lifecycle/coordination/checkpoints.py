"""A folder's checkpoints: finds the newest, keeps one from deletion, and repairs a crash."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination import paths, reports
from estrata.lifecycle.coordination.ledger import Ending, Ledger

_SHARD = re.compile(r"part-\d{5}-of-\d{5}\.(index|data-\d{5}-of-\d{5})(\.tempstate\d+)?")


class Checkpoint(NamedTuple):
    path: str
    global_step: int


def _read_state(model_dir: str) -> Any:
    """The `checkpoint` file, or None if it is absent or damaged."""
    # TensorFlow's own reader gets the size first, which fails if the chief then rewrites the file.
    folder, state = paths.literal(model_dir), CheckpointState()
    try:
        text_format.Merge(storage.read_bytes(os.path.join(folder, "checkpoint")).decode(), state)
    except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError, text_format.ParseError):
        return None
    if not state.model_checkpoint_path:
        return None

    def full_path(path: str) -> str:
        return path if storage.is_remote(path) else os.path.join(folder, path)

    state.model_checkpoint_path = full_path(state.model_checkpoint_path)
    state.all_model_checkpoint_paths[:] = list(map(full_path, state.all_model_checkpoint_paths))
    return state


def _prefer_local_copy(path: str, folder: str) -> str:
    """The checkpoint of this name in `folder`, if there is one: the folder may have been moved."""
    local_copy = os.path.join(folder, os.path.basename(path))
    return local_copy if local_copy == path or storage.exists(f"{local_copy}.index") else path


def saved_steps(model_dir: str) -> list[int]:
    names = storage.list_folder(model_dir)
    matches = [re.fullmatch(r"model\.ckpt-([0-9]+)\.index", name) for name in names]
    return sorted(int(match[1]) for match in matches if match)


def _file_names(checkpoint: Checkpoint) -> list[str]:
    folder, prefix = os.path.split(checkpoint.path)
    shard = re.compile(re.escape(prefix) + r"\.data-\d{5}-of-\d{5}")
    return [*filter(shard.fullmatch, storage.list_folder(folder)), f"{prefix}.index"]


def size(checkpoint: Checkpoint) -> int:
    folder = os.path.dirname(checkpoint.path)
    return sum(storage.stat(os.path.join(folder, name)).size for name in _file_names(checkpoint))


def latest(model_dir: str) -> Checkpoint | None:
    """The newest checkpoint. Its step comes from its name, since workers train on during a save."""
    # A chief that keeps one checkpoint may replace it between the two reads.
    for _ in range(3):
        state = _read_state(model_dir)
        if state is None:
            return None
        path = _prefer_local_copy(state.model_checkpoint_path, paths.literal(model_dir))
        if storage.exists(f"{path}.index"):
            suffix = path.rpartition("-")[2]
            step = suffix if suffix.isdigit() else tf.train.load_variable(path, "global_step")
            return Checkpoint(path, int(step))
    return None


def valid_ending(ledger: Ledger) -> Ending | None:
    """The recorded ending, or None if it no longer describes the newest checkpoint."""
    ending = ledger.ending()
    if ending is None:
        return None
    checkpoint = latest(ledger.model_dir)
    if checkpoint is None or checkpoint.global_step != ending.global_step:
        return None
    if ending.checkpoint_bytes in (None, size(checkpoint)):
        return ending
    # The checkpoint is damaged, which matters only if an export has yet to be made from it.
    exports = [path for path in ledger.final_exports(ending.global_step).values() if path]
    exported = [storage.exists(os.path.join(ledger.model_dir, path)) for path in exports]
    return ending if exported and all(exported) else None


@contextlib.contextmanager
def pinned(checkpoint: Checkpoint, scratch: str) -> Iterator[Checkpoint | None]:
    """Yields a private copy of a checkpoint, or None if the chief has already deleted it."""
    folder, prefix = os.path.split(checkpoint.path)
    copies = os.path.join(scratch, "pinned")
    try:
        try:
            # The saver deletes the index first, so if it can be copied last, nothing was missing.
            names = _file_names(checkpoint)
            if storage.exists(f"{checkpoint.path}.meta"):
                names.insert(0, f"{prefix}.meta")
            for name in names:
                storage.copy(os.path.join(folder, name), os.path.join(copies, name))
        except FileNotFoundError:
            yield None
        else:
            yield checkpoint._replace(path=os.path.join(paths.literal(copies), prefix))
    finally:
        storage.remove(copies)


def _is_intact(path: str) -> bool:
    """Whether a checkpoint can be restored. Reading each tensor verifies its checksum."""
    try:
        reader = tf.train.load_checkpoint(path)
        types = reader.get_variable_to_dtype_map()
        for name, dtype in sorted(types.items()):  # In stored order, to avoid seeks.
            if dtype != tf.variant:  # Python cannot read an iterator's state.
                reader.get_tensor(name)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError):
        return False
    return bool(types)


def fall_back_to_intact_checkpoint(model_dir: str) -> None:
    """Points the `checkpoint` file at the newest checkpoint that can be read. Deletes nothing."""
    state_file, folder = os.path.join(model_dir, "checkpoint"), paths.literal(model_dir)
    if not storage.exists(state_file):
        return
    state = _read_state(model_dir)
    listed = list(state.all_model_checkpoint_paths) if state else []
    # A copied folder may list the original's checkpoints, which the saver would go on to delete.
    local = [os.path.join(folder, os.path.basename(path)) for path in listed]
    named = state and _prefer_local_copy(state.model_checkpoint_path, folder)
    if state and _is_intact(named):
        if named == state.model_checkpoint_path and local == listed:
            return
        chosen = named
    else:
        steps = saved_steps(model_dir)
        saved = [os.path.join(folder, f"model.ckpt-{step}") for step in steps]
        older = saved[: saved.index(named)] if named in saved else saved
        candidates = [*(path for path in older if path not in local), *local]
        chosen = next(filter(_is_intact, reversed(candidates)), None)
        damaged = os.path.join(model_dir, os.path.basename(named)) if state else state_file
        if chosen is None:
            raise EstrataError(
                f"{damaged} is damaged, and the folder has no intact checkpoint to resume from. "
                f"To train from the start, remove {state_file}."
            )
        message = f"{damaged} is damaged; resuming from {os.path.basename(chosen)}."
        tf.get_logger().warning("%s", message)
        reports.notify(message)
        local = local[: local.index(chosen) + 1] if chosen in local else []
    prefix = os.path.join(folder, "")
    repaired = tf.compat.v1.train.generate_checkpoint_state_proto("/", chosen.removeprefix(prefix))
    # List no checkpoint that was not listed before, since the saver deletes those in the list.
    repaired.all_model_checkpoint_paths[:] = map(os.path.basename, local)
    storage.write_bytes(state_file, str(repaired).encode())


def remove_partial_saves(ledger: Ledger) -> None:
    """Removes TensorFlow's temporary files, but only of saves that the ledger shows were ours."""
    prefixes = [f"model.ckpt-{step}" for step in ledger.position_steps()]
    if not prefixes:
        return
    written = {"checkpoint", "graph.pbtxt", *(f"{prefix}.meta" for prefix in prefixes)}
    for name in storage.list_folder(ledger.model_dir):
        path = os.path.join(ledger.model_dir, name)
        if (temporary := re.fullmatch(r"(.+)\.tmp[0-9a-f]{32}", name)) and temporary[1] in written:
            storage.remove_file(path)
        elif name.endswith("_temp") and name.removesuffix("_temp") in prefixes:
            storage.remove_files(path, filter(_SHARD.fullmatch, storage.list_folder(path)))
