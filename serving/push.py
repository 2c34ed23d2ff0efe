"""Adds versions under a base path that a server may be watching."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

from estrata import storage
from estrata.errors import ServingError
from estrata.lifecycle import recorded_metrics
from estrata.prediction.saved_model import complete_versions, read_record, reads_as_pattern
from serving.check import load_in_clean_process
from serving.interface import require_same_interface
from serving.servable import Servable
from serving.versions import add_version

_RESTORES = "assets.extra/restores_version"  # In a rollback's copy: the number of the original.


class PushResult(NamedTuple):
    version: int
    is_new: bool


def _sources(model: str) -> dict[str, str]:
    """The path of each file to copy, by its name in the version. The graph is last."""
    names = storage.model_files(model)
    return {name: os.path.join(model, name) for name in names if name != _RESTORES}


def _digest(model: str) -> str:
    digest = hashlib.sha256()
    for name, path in _sources(model).items():
        if name == recorded_metrics.FILE:  # A push may have added it.
            continue
        digest.update(name.encode())
        with storage.open_read(path) as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def _check_loads(version: int, path: str) -> None:
    try:
        servable = Servable("candidate", version, path)
        with contextlib.closing(servable.model):
            servable.warm_up()
    except ServingError as error:
        raise ServingError(
            f"Version {version} cannot be served, so nothing has changed; choose another with "
            f"--version. {error}"
        ) from None


def push(
    model: str, base_path: str, approve: Callable[[str | None], None] = lambda live: None
) -> PushResult:
    """Copies a model to the next version, unless it is the newest already.

    `approve` is given the live version's path, if there is one, and raises to stop the push.
    """
    reads_as_pattern(base_path)  # Raises for a path that no server could load from.
    live = max(complete_versions(base_path).items(), default=None)
    if live and _digest(live[1]) == _digest(model):
        return PushResult(live[0], is_new=False)
    approve(live[1] if live else None)
    files: dict[str, str | bytes] = {}
    if not read_record(model) and (metrics := recorded_metrics.find(model)):
        files[recorded_metrics.FILE] = recorded_metrics.encode(metrics)
    version = add_version(base_path, files | _sources(model), live[0] if live else None)
    return PushResult(version, is_new=True)


def push_export(
    model: str,
    base_path: str,
    force: bool = False,
    warn: Callable[[str], None] = warnings.warn,
    judge: Callable[[str | None], None] = lambda live: None,
) -> PushResult:
    """Pushes any SavedModel that can answer. Unless forced, it must not break existing clients.

    `judge` is called last, as `push` calls `approve`.
    """

    def approve(live: str | None) -> None:
        for warning in load_in_clean_process(model):
            warn(warning)
        if live and not force:
            require_same_interface(live, model)
        judge(live)

    return push(model, base_path, approve)


def roll_back(base_path: str, to_version: int | None = None) -> tuple[int, int]:
    """Serves an earlier version again, as a copy under the next number. Returns both numbers.

    Nothing is deleted, and rolling back again goes further back.
    """
    versions = complete_versions(base_path)

    def original(version: int) -> int:
        marker = os.path.join(versions.get(version, ""), _RESTORES)
        if version not in versions or not storage.exists(marker):
            return version
        text = storage.read_bytes(marker).strip()
        return int(text) if text.isdigit() else version

    if not versions:
        raise ServingError(
            f"{base_path} holds no version of a model. Name the folder that `estrata push --to` "
            "was given."
        )
    if to_version is None:
        newest = max(versions)
        live = original(newest)
        to_version = max((version for version in versions if version < live), default=None)
        if to_version is None:
            restores = f", a copy of version {live}," if live != newest else ""
            others = f", or choose one of {list(versions)} with --version" if restores else ""
            raise ServingError(
                f"There is nothing to roll back to: the live version {newest}{restores} is the "
                f"oldest model in {base_path}. Push the model that should be served{others}."
            )
    elif to_version not in versions:
        raise ServingError(
            f"{base_path} has no version {to_version}. Choose one of {list(versions)}."
        )
    _check_loads(to_version, versions[to_version])
    files: dict[str, str | bytes] = {_RESTORES: str(original(to_version)).encode()}
    files |= _sources(versions[to_version])
    return to_version, add_version(base_path, files, max(versions))
