"""Loads and unloads model versions as their folders and the configuration change."""

import argparse
import concurrent.futures
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tensorflow_serving.apis import get_model_status_pb2, status_pb2

from estrata import storage
from estrata.errors import ServingError
from estrata.prediction.saved_model import versions_under
from estrata.process.memory import release_to_system
from serving.errors import RequestError
from serving.servable import Servable
from serving.server.config import check_model_config

_log = logging.getLogger(__name__)
_Status = get_model_status_pb2.ModelVersionStatus
Load = Callable[[str, int, str], Servable]  # From a model's name, a version and its path.


class _Failure(NamedTuple):
    message: str
    attempts: int
    at: float
    files: dict[str, storage.Stat]


@dataclasses.dataclass
class _Model:
    """One model's versions. `loaded` is replaced, never mutated, so requests need no lock."""

    config: Any
    load: Load
    flags: argparse.Namespace
    loaded: dict[int, Servable] = dataclasses.field(default_factory=dict)
    states: dict[int, int] = dataclasses.field(default_factory=dict)
    failures: dict[int, _Failure] = dataclasses.field(default_factory=dict)

    def _load(self, version: int, path: str) -> bool:
        failure, files = self.failures.get(version), storage.stats_under(path)
        attempts = 0
        if failure and failure.files == files:  # Changed files get a fresh set of attempts.
            attempts = failure.attempts
            is_too_soon = (
                time.monotonic() < failure.at + self.flags.load_retry_interval_micros / 1e6
            )
            if attempts > self.flags.max_num_load_retries or is_too_soon:
                return False
        self.states = self.states | {version: _Status.LOADING}
        try:
            servable = self.load(self.config.name, version, path)
        except Exception as error:  # A broken version must not stop the others.
            self.failures[version] = _Failure(str(error), attempts + 1, time.monotonic(), files)
            self.states = self.states | {version: _Status.END}
            _log.error("Version %d of %s failed to load: %s", version, self.config.name, error)
            return False
        self.failures.pop(version, None)
        self.loaded = self.loaded | {version: servable}
        self.states = self.states | {version: _Status.AVAILABLE}
        _log.info("Serving version %d of %s", version, self.config.name)
        return True

    def refresh(self) -> None:
        dirs = versions_under(self.config.base_path)
        policy = self.config.model_version_policy
        choice = policy.WhichOneof("policy_choice")
        candidates = list(reversed(dirs))
        if choice == "specific":
            candidates = [version for version in candidates if version in policy.specific.versions]
        limit = len(dirs) if choice in ("all", "specific") else max(policy.latest.num_versions, 1)
        keep: list[int] = []
        for version in candidates:
            if len(keep) < limit and (version in self.loaded or self._load(version, dirs[version])):
                keep.append(version)
        # Loaded versions stay if nothing replaces them, as when the folder is briefly unreachable.
        if keep or choice == "specific":
            self.states = self.states | dict.fromkeys(set(self.loaded) - set(keep), _Status.END)
            # A request in flight holds its version, whose session closes once it is let go.
            self.loaded = {version: self.loaded[version] for version in keep}


class Registry:
    def __init__(self, load: Load, flags: argparse.Namespace) -> None:
        self._load, self._flags = load, flags
        self._lock = threading.RLock()
        self._models: dict[str, _Model] = {}
        self._loaders = concurrent.futures.ThreadPoolExecutor(max(flags.num_load_threads, 1))
        self._states: list[dict[int, int]] = []
        self._collections_due = 0

    def _update_models(self, action: Callable[[_Model], None], models: Collection[_Model]) -> None:
        """Runs `action` on each model, then collects garbage, since unloaded graphs hold cycles."""
        list(self._loaders.map(action, models))
        states = [model.states for model in models]
        if states != self._states:
            self._states, self._collections_due = states, 2
        if self._collections_due:  # The second is for a version that a request was still using.
            self._collections_due -= 1
            release_to_system()

    def configure(self, config: Any) -> None:
        """Applies a whole configuration, or raises and leaves the last one in force."""
        check_model_config(config)
        with self._lock:
            models = {}
            for entry in config.model_config_list.config:
                old = self._models.get(entry.name)
                if old and old.config.base_path == entry.base_path:
                    model = dataclasses.replace(old, config=entry)
                else:
                    model = _Model(entry, self._load, self._flags)
                for label, version in entry.version_labels.items():
                    is_new = not old or old.config.version_labels.get(label) != version
                    is_early = is_new and version not in model.loaded
                    if is_early and not self._flags.allow_version_labels_for_unavailable_models:
                        raise RequestError(
                            f"Cannot assign label {label} to version {version} of model "
                            f"{entry.name}, which is not available yet. "
                            "Load it first, or set --allow_version_labels_for_unavailable_models.",
                            "FAILED_PRECONDITION",
                        )
                models[entry.name] = model
            self._update_models(_Model.refresh, models.values())
            self._models = models

    def refresh(self) -> None:
        def refresh(model: _Model) -> None:
            try:
                model.refresh()
            except OSError as error:
                _log.error("Cannot read %s: %s", model.config.base_path, error)

        with self._lock:
            self._update_models(refresh, self._models.values())

    def require_a_version_of_each(self) -> None:
        for model in self._models.values():
            if model.loaded:
                continue
            if model.failures:
                raise ServingError(next(iter(model.failures.values())).message)
            raise ServingError(
                f"No version to serve under {model.config.base_path}. "
                "Versions are numbered folders that hold a SavedModel, as `estrata push` makes."
            )

    def servable(self, spec: Any) -> Servable:
        if not spec.name:
            raise RequestError("Missing ModelSpec")
        model = self._models.get(spec.name)
        loaded = model.loaded if model else {}
        version = spec.version.value if spec.HasField("version") else None
        if spec.HasField("version_label"):
            if model is None or spec.version_label not in model.config.version_labels:
                raise RequestError(f"Unrecognized servable version label: {spec.version_label}")
            version = model.config.version_labels[spec.version_label]
        servable = loaded.get(max(loaded, default=0) if version is None else version)
        if servable is None:
            name = spec.name
            wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise RequestError(f"Servable not found for request: {wanted}", "NOT_FOUND")
        return servable

    def status(self, spec: Any) -> Any:
        if not spec.name:
            raise RequestError("Missing ModelSpec")
        model = self._models.get(spec.name)
        states = model.states if model else {}
        versions = sorted(states, reverse=True)
        if spec.HasField("version"):
            versions = [version for version in versions if version == spec.version.value]
        if model is None or not versions:
            which = f"version {spec.version.value}" if spec.HasField("version") else "any versions"
            raise RequestError(f"Could not find {which} of model {spec.name}", "NOT_FOUND")
        response = get_model_status_pb2.GetModelStatusResponse()
        for version in versions:
            status = status_pb2.StatusProto()
            if failure := model.failures.get(version):
                status = status_pb2.StatusProto(error_code="UNKNOWN", error_message=failure.message)
            response.model_version_status.add(version=version, state=states[version], status=status)
        return response
