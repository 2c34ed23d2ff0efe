"""Puts a model folder in order before the chief restores from it."""

import os
import re

import tensorflow as tf

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination import checkpoints, paths, reports
from estrata.lifecycle.coordination.ledger import Ledger

_SHARD = re.compile(r"part-\d{5}-of-\d{5}\.(index|data-\d{5}-of-\d{5})(\.tempstate\d+)?")


def _is_whole(path: str) -> bool:
    """Reads every tensor, which checks its checksum."""
    try:
        reader = tf.train.load_checkpoint(path)
        types = reader.get_variable_to_dtype_map()
        for name, dtype in sorted(types.items()):  # As they are stored, so that it need not seek.
            if dtype != tf.variant:  # Python cannot read an iterator's state.
                reader.get_tensor(name)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError):
        return False
    return bool(types)


def fall_back_to_whole_checkpoint(model_dir: str) -> None:
    """Has the `checkpoint` file name the newest checkpoint that can be read. Deletes nothing."""
    state_file, folder = os.path.join(model_dir, "checkpoint"), paths.literal(model_dir)
    if not storage.exists(state_file):
        return
    state = checkpoints.read_state(model_dir)
    listed = list(state.all_model_checkpoint_paths) if state else []
    # A copied folder may list the original's checkpoints, which the saver would go on to delete.
    own = [os.path.join(folder, os.path.basename(path)) for path in listed]
    named = state and checkpoints.located(state.model_checkpoint_path, folder)
    if state and _is_whole(named):
        if named == state.model_checkpoint_path and own == listed:
            return
        chosen = named
    else:
        steps = checkpoints.saved_steps(model_dir)
        saved = [os.path.join(folder, f"model.ckpt-{step}") for step in steps]
        older = saved[: saved.index(named)] if named in saved else saved
        candidates = [*(path for path in older if path not in own), *own]
        chosen = next(filter(_is_whole, reversed(candidates)), None)
        damaged = os.path.join(model_dir, os.path.basename(named)) if state else state_file
        if chosen is None:
            raise EstrataError(
                f"{damaged} is damaged, and the folder has no whole checkpoint to resume from. "
                f"To train from the start, remove {state_file}."
            )
        message = f"{damaged} is damaged; resuming from {os.path.basename(chosen)}."
        tf.get_logger().warning("%s", message)
        reports.notify(message)
        own = own[: own.index(chosen) + 1] if chosen in own else []
    inside = os.path.join(folder, "")
    repaired = tf.compat.v1.train.generate_checkpoint_state_proto("/", chosen.removeprefix(inside))
    # Only what was listed before, since the saver deletes what is listed.
    repaired.all_model_checkpoint_paths[:] = map(os.path.basename, own)
    storage.write_bytes(state_file, str(repaired).encode())


def clear_cut_short_saves(ledger: Ledger) -> None:
    """Removes TensorFlow's drafts of the saves that the ledger shows estrata to have begun."""
    prefixes = [f"model.ckpt-{step}" for step in ledger.position_steps()]
    if not prefixes:
        return
    drafted = {"checkpoint", "graph.pbtxt", *(f"{prefix}.meta" for prefix in prefixes)}
    for name in storage.list_folder(ledger.model_dir):
        path = os.path.join(ledger.model_dir, name)
        if (draft := re.fullmatch(r"(.+)\.tmp[0-9a-f]{32}", name)) and draft[1] in drafted:
            storage.remove_file(path)
        elif name.endswith("_temp") and name.removesuffix("_temp") in prefixes:
            storage.remove_files(path, filter(_SHARD.fullmatch, storage.list_folder(path)))
