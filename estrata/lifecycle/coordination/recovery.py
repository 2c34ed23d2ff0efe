"""Repairs a model folder after a crash, before the chief restores from it."""

import os
import re

import tensorflow as tf

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination import checkpoints, paths, reports
from estrata.lifecycle.coordination.ledger import Ledger

_SHARD = re.compile(r"part-\d{5}-of-\d{5}\.(index|data-\d{5}-of-\d{5})(\.tempstate\d+)?")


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
    state = checkpoints.read_state(model_dir)
    listed = list(state.all_model_checkpoint_paths) if state else []
    # A copied folder may list the original's checkpoints, which the saver would go on to delete.
    local = [os.path.join(folder, os.path.basename(path)) for path in listed]
    named = state and checkpoints.prefer_local_copy(state.model_checkpoint_path, folder)
    if state and _is_intact(named):
        if named == state.model_checkpoint_path and local == listed:
            return
        chosen = named
    else:
        steps = checkpoints.saved_steps(model_dir)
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
