"""Whether a job folder's prepared data still matches the job's files and settings."""

import os
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from estrata import storage
from estrata.data.files.formats import folder_values
from estrata.data.files.remote import ListedPath, for_each_file
from trainer.data.changes import Change, FileChange, OtherChange, changed_settings, excluding
from trainer.data.manifest import Manifest, SourceFile, SplitRule
from trainer.settings import Job

MANIFEST = "prepared/manifest.json"
# A key in a manifest's settings while its sample is being replaced. The text is a stored format.
REDRAWING = "an unfinished draw"


def _parts(path: str) -> list[str]:
    """The files that make up an input: itself, or all those of a Zarr store."""
    if isinstance(path, ListedPath) or not storage.is_folder(path):
        return [path]
    return [os.path.join(path, name) for name in storage.files_under(path)]


def _stat(path: str) -> storage.Stat:
    if isinstance(path, ListedPath):
        return path.stat
    stats = list(map(storage.stat, _parts(path)))
    return storage.Stat(sum(s.size for s in stats), max((s.modified_ns for s in stats), default=0))


def _digest(path: str) -> str | None:
    """A file's checksum. A remote file is not downloaded, so it has only what its store knows."""
    if storage.is_remote(path):
        stored = list(map(storage.checksum, _parts(path)))
        if None in stored:
            return None
        return stored[0] if len(stored) == 1 else f"parts:{zlib.crc32(str(stored).encode()):08x}"
    checksum = 0
    for part in _parts(path):
        with storage.open_read(part) as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    return f"crc32:{checksum:08x}"


def describe_file(path: str) -> SourceFile:
    return SourceFile(path=str(path), **_stat(path)._asdict(), digest=_digest(path))


def describe_in_background(paths: Sequence[str]) -> Callable[[], tuple[SourceFile, ...]]:
    """Starts to compute the files' digests, and returns a function that waits for them."""
    stats, described = for_each_file(_stat, paths), Future[list[SourceFile]]()

    def describe() -> None:
        try:
            described.set_result(for_each_file(describe_file, paths))
        except Exception as error:
            described.set_exception(error)

    def wait() -> tuple[SourceFile, ...]:
        sources = []
        for source, path, stat in zip(described.result(), paths, stats, strict=True):
            # If the file changed meanwhile, its digest may not match the rows that were read.
            digest = source.digest if _stat(path) == stat else None
            sources.append(SourceFile(path=source.path, **stat._asdict(), digest=digest))
        return tuple(sources)

    threading.Thread(target=describe, daemon=True).start()  # A failed command need not wait.
    return wait


def _is_same(source: SourceFile, path: str) -> bool:
    """A file that was only moved, copied or touched is the same file."""
    size, modified_ns = _stat(path)
    if size != source.size or folder_values(path) != folder_values(source.path):
        return False
    if (path, modified_ns) == (source.path, source.modified_ns):
        return True
    return source.digest is not None and source.digest == _digest(path)


def preparation_settings(job: Job) -> dict[str, Any]:
    """The settings that affect prepared data, as the manifest stores them.

    Defaults are left out, so that a release can add a setting. The keys are a stored format.
    """
    included: Any = {
        "task": True,
        "seed": True,
        "eval": {"sample_size", "slices", "group", "strata"},
        "data": True,
        # A warm start's first weights are prepared too.
        "model": True if job.model.warm_start else {"loss", "tweedie_power", "quantiles"},
    }
    settings = job.model_dump(
        mode="json",
        include=included,
        exclude={"data": {"train", "eval", "positive"}, "model": {"warm_start"}},
        exclude_defaults=True,
    )
    if job.eval.final == "sample":  # The pilot then scores every row.
        settings["eval"] = settings.get("eval", {}) | {"final": job.eval.final}
    if job.model.warm_start:
        settings["model.warm_start is set"] = True
    return settings | {
        "eval.stop_after is set": bool(job.eval.stop_after),
        "model.model_fn is set": bool(job.model.model_fn),
    }


def _keeps_split(manifest: Manifest, job: Job) -> bool:
    """Whether `data.split` only names the split that was inferred for this folder."""
    if not job.data.split or "split" in manifest.settings.get("data", {}):
        return False
    return job.data.split.as_written() == (manifest.split or SplitRule()).setting


def changes(manifest: Manifest, job: Job, files: Mapping[str, Sequence[str]]) -> list[Change]:
    """How the job's settings and files differ from those that the data was prepared from."""
    settings = changed_settings(manifest.settings, preparation_settings(job))
    if _keeps_split(manifest, job):
        settings = excluding(settings, ["data.split"])
    return [*settings, *changed_files(manifest.sources, files)]


def changed_files(
    recorded: Mapping[str, Sequence[SourceFile]], files: Mapping[str, Sequence[str]]
) -> list[Change]:
    found: list[Change] = []
    for role, paths in files.items():
        sources = recorded[role]
        if len(sources) != len(paths):
            counts = f"was {len(sources)} files and is now {len(paths)}"
            found.append(OtherChange(f"data.{role} {counts}"))
            continue
        for source, path in zip(sources, paths, strict=True):
            if not _is_same(source, path):
                found.append(FileChange(source.path, path))
    return found
