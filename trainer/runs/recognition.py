"""Finds the files in a folder that estrata wrote, from its manifest, checkpoints and results.

`WrittenFiles` uses this to record the files of roles, of killed commands and of release 0.1.0.
"""

import contextlib
import os
import re
from collections.abc import Iterator

import yaml

from estrata import storage
from estrata.columns.statistics import VOCABULARY_FILE
from estrata.engines.processes import LOG_HEADER
from estrata.errors import JobError
from estrata.evaluation import profile
from estrata.lifecycle.coordination.ledger import Ledger
from trainer.data.manifest import Prepared
from trainer.data.stored import record_type
from trainer.runs.partitions import (
    SEARCH_INDEX,
    partition_folder,
    read_index,
    read_partition_result,
)
from trainer.runs.results import (
    FULL_RESULT,
    REPORT,
    RESULT,
    SETTINGS,
    is_full_result,
    is_result,
    stored_json,
)
from trainer.runs.written_files import read_head
from trainer.tasks import TASKS

CHECKPOINT_FILE = r"model\.ckpt-(\d+)\.(index|meta|data-\d{5}-of-\d{5})"
MODEL_FILES = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    "assets.extra/estrata.json",
    profile.EXPORTED,
    "assets.extra/tf_serving_warmup_requests",
)
_CONTENT_SECURITY_POLICY = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ROLE_OUTPUT = rb"tensorflow[:/]|/trainer/task\.py|^estrata error: "
_HEAD_BYTES = 1 << 16


def _head(folder: str, name: str) -> bytes:
    path = os.path.join(folder, name)
    return read_head(path, _HEAD_BYTES) if storage.is_plain_file(path) else b""


def list_matching(folder: str, subfolder: str, pattern: str) -> list[str]:
    """Lists a subfolder's entries that match a regular expression, relative to `folder`."""
    names = storage.list_folder(os.path.join(folder, subfolder))
    return [os.path.join(subfolder, name) for name in names if re.fullmatch(pattern, name)]


def is_report(folder: str) -> bool:
    head = _head(folder, REPORT)
    titles = ["Search for", *(f"{name.capitalize()} of" for name in TASKS)]
    is_titled = any(f"<title>{title} ".encode() in head for title in titles)
    return head.startswith(b"<!doctype html>") and is_titled and _CONTENT_SECURITY_POLICY in head


def _is_parquet(folder: str, name: str) -> bool:
    return _head(folder, name).startswith(b"PAR1")


def _has_our_settings(folder: str) -> bool:
    """Whether `settings.yaml` is formatted exactly as PyYAML writes it, unlike a person's file."""
    if not _head(folder, SETTINGS).startswith((b"task:", b"data:")):
        return False
    text = storage.read_bytes(os.path.join(folder, SETTINGS))
    with contextlib.suppress(yaml.YAMLError):
        dumped = yaml.safe_dump(yaml.safe_load(text), sort_keys=False, allow_unicode=True)
        return dumped.encode() == text
    return False


def _prepared_files(folder: str) -> Iterator[str]:
    prepared = Prepared(folder)
    try:
        manifest = prepared.manifest()
    except JobError:
        return
    if manifest is None:
        return
    yield "prepared/manifest.json"
    if isinstance(stored_json(folder, "prepared/profile.json"), dict | list):
        yield "prepared/profile.json"
    tables = [f"prepared/eval/part-{index:05d}.parquet" for index in range(manifest.eval_files)]
    tables.append("prepared/sample.parquet")
    if manifest.settings.get("eval.stop_after is set"):
        tables.append("prepared/sample-final.parquet")
    yield from (name for name in tables if _is_parquet(folder, name))
    for vocabulary in manifest.statistics.large.values():
        yield f"prepared/vocabularies/{vocabulary.file}"
    if manifest.start:
        warm_start_files = r"(weights|tables|table-squares|learnt|ancestors)\.bin"
        yield from list_matching(folder, "prepared/start", warm_start_files)
    rows, width = manifest.gradient_rows, record_type(manifest.table).itemsize
    sizes = [min(manifest.shard_rows, rows - at) for at in range(0, rows, manifest.shard_rows)]
    for index, size in enumerate([manifest.rows.validation, *sizes], -1):
        path = prepared.shard(index)
        if storage.is_plain_file(path) and storage.stat(path).size == size * width:
            yield f"prepared/train/{os.path.basename(path)}"


def _checkpoint_files(folder: str) -> Iterator[str]:
    # The ledger lists a step before its checkpoint is saved, and `checkpoint` lists it after.
    steps = set(map(str, Ledger(folder).position_steps()))
    if not steps:
        return
    state = _head(folder, "checkpoint")
    if state.startswith(b"model_checkpoint_path:"):
        yield "checkpoint"
        steps.update(re.findall(r'model\.ckpt-(\d+)"', state.decode(errors="replace")))
    for name in list_matching(folder, "", CHECKPOINT_FILE):
        if re.split(r"[-.]", name)[2] in steps:
            yield name
    for subfolder in ("", "eval"):
        for name in list_matching(folder, subfolder, r"events\.out\.tfevents\.\d+\..+"):
            if b"brain.Event" in _head(folder, name)[:64]:
                yield name


def _export_files(folder: str) -> Iterator[str]:
    ledger = Ledger(folder)
    for name in list_matching(ledger.path(), "exports/final", r"\d+\.json"):
        versions = stored_json(ledger.path(), name)
        if isinstance(versions, dict) and "export/final" in versions:
            export = f"export/final/{versions['export/final']}"
            yield from (f"{export}/{file}" for file in MODEL_FILES)
            yield from list_matching(folder, f"{export}/assets", VOCABULARY_FILE)
            shards = r"variables\.data-\d{5}-of-\d{5}"
            yield from list_matching(folder, f"{export}/variables", shards)


def _input_files(folder: str) -> Iterator[str]:
    """Yields the DataFrame rows that `trainer.frames.fit` wrote."""
    parts = r"_SUCCESS|(rows|[0-9a-f]{32}|part-\d+-[0-9a-f-]{36}-c\d+(\.\w+)?)\.parquet"
    for role in ("input/train", "input/eval"):
        for pointer in list_matching(folder, role, r"[0-9a-f]{16}\.json"):
            if re.fullmatch(r"[0-9a-f]{32}", rows := str(stored_json(folder, pointer))):
                yield pointer
                yield from list_matching(folder, f"{role}/{rows}", parts)


def _run_files(folder: str) -> Iterator[str]:
    for list_files in (_prepared_files, _checkpoint_files, _export_files, _input_files):
        yield from list_files(folder)
    if _has_our_settings(folder):
        yield SETTINGS
    # Only a run that has ended writes results.
    if storage.exists(Ledger(folder).path("ending.json")):
        if is_result(stored_json(folder, RESULT)):
            yield RESULT
        if is_full_result(stored_json(folder, FULL_RESULT)):
            yield FULL_RESULT
        if is_report(folder):
            yield REPORT
    for name in list_matching(folder, "logs", r"(chief|evaluator|(worker|ps)-\d+)\.log"):
        head = _head(folder, name)
        if not head or head.startswith(LOG_HEADER) or re.search(_ROLE_OUTPUT, head):
            yield name


def _search_files(folder: str) -> Iterator[str]:
    try:
        index = read_index(folder)
    except JobError:
        return
    if index is None:
        return
    yield SEARCH_INDEX
    for key in index.keys:
        partition = partition_folder("", key)
        rows = list_matching(folder, f"{partition}/rows", r"\d{5}\.parquet")
        yield from (name for name in rows if _is_parquet(folder, name))
        yield from (f"{partition}/model/{name}" for name in MODEL_FILES)
        if read_partition_result(os.path.join(folder, partition)):
            yield f"{partition}/{RESULT}"
    if b'"output","status"' in _head(folder, "results.csv").partition(b"\n")[0]:
        yield "results.csv"
        if _head(folder, "results.nc").startswith((b"\x89HDF", b"CDF")):
            yield "results.nc"
    if is_report(folder):
        yield REPORT


def recognised(folder: str, command: str) -> set[str]:
    """Returns the names of the files that `command`, "run" or "search", has written."""
    names = _search_files(folder) if command == "search" else _run_files(folder)
    with storage.cached_listing(folder):
        return {name for name in names if storage.is_plain_file(os.path.join(folder, name))}
