"""Runs any `Exporter` so that each export happens once and is atomic, across restarts."""

import abc
import copy
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.early_stopping import read_eval_metrics

from estrata import storage
from estrata.lifecycle import recorded_metrics
from estrata.lifecycle.coordination import paths
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger


class PostprocessingExporter(tf.estimator.Exporter):
    """An exporter that edits its SavedModel in the staging folder, before it is published.

    It keeps its own record of the metrics. Other exports get that of `recorded_metrics`.
    """

    @abc.abstractmethod
    def postprocess(self, staged_dir: str, report_progress: Callable[[], None]) -> None:
        """Long work must call `report_progress` as it advances, or the chief takes over."""


def publish(staged: str, target: str) -> None:
    """Moves a SavedModel into place. Where it must be copied, `saved_model.pb` goes last."""
    can_rename = storage.renames_atomically(staged) and storage.renames_atomically(target)
    if can_rename and not storage.exists(target):
        storage.make_folder(os.path.dirname(target))
        os.rename(staged, target)
        return
    storage.copy_model(staged, target)
    storage.remove(staged)


@dataclasses.dataclass
class ExportRunner:
    """Runs one exporter, recording each export first in the ledger (the run's stored state)."""

    exporter: tf.estimator.Exporter
    estimator: tf.estimator.Estimator
    eval_name: str | None
    ledger: Ledger
    scratch: str
    report_progress: Callable[[], None]

    def __post_init__(self) -> None:
        self._name = self.exporter.name
        self._folder = os.path.join(self.ledger.model_dir, "export", self._name)
        self._returned: dict[int, Any] = {}

    def _paths(self, global_step: int) -> list[str]:
        versions = self.ledger.exports(self._name, global_step)
        return [self._resolve(os.path.join(base, version)) for base, version in versions.items()]

    def _is_export_complete(self, global_step: int) -> bool:
        return all(map(storage.holds_model, self._paths(global_step)))

    def _resolve(self, path: str) -> str:
        return path if storage.is_remote(path) else os.path.join(self.ledger.model_dir, path)

    def _relative(self, path: str) -> str:
        """Paths are stored relative to the model folder, so that it can be moved."""
        inside = os.path.join(self.ledger.model_dir, "")
        return path.removeprefix(inside) if path.startswith(inside) else storage.absolute(path)

    def has_final_export(self, ending: Ending) -> bool:
        """Whether the exporter ran on the final checkpoint, and its last export is still there."""
        exports = self.ledger.final_exports(ending.global_step)
        if self._name not in exports:
            return False
        if (result := exports[self._name]) and not storage.exists(self._resolve(result)):
            return False
        return all(map(self._is_export_complete, self.ledger.exported_steps(self._name)[-1:]))

    def result(self, ending: Ending) -> Any:
        """Returns the exporter's final result, or the export's path if another process made it."""
        path = self.ledger.final_exports(ending.global_step)[self._name]
        return self._returned.get(ending.global_step, path and self._resolve(path).encode())

    def export_final(self, checkpoint: Checkpoint, metrics: dict[str, Any], ending: Ending) -> None:
        """Runs the exporter on the final checkpoint, unless that was already done."""
        if self.has_final_export(ending):
            return
        result = self.run(checkpoint, metrics, ending)
        if result is not None:
            self._returned[ending.global_step] = result
        else:  # BestExporter returns None for a checkpoint that it had exported before the end.
            result = next(iter(self._paths(ending.global_step)), None)
        path = os.fsdecode(result) if isinstance(result, bytes | str | os.PathLike) else ""
        results = self.ledger.final_exports(ending.global_step)
        results[self._name] = self._relative(path) if path and storage.exists(path) else None
        self.ledger.record_final_exports(ending.global_step, results)

    def _restore_best_result(self, best: dict[str, Any]) -> None:
        """Tells a BestExporter the best result so far, by a dry run that exports nothing."""
        no_export = copy.copy(self.estimator)
        no_export.export_saved_model = lambda *args, **kwargs: None
        # Calls the base class, since an override may have side effects.
        tf.estimator.BestExporter.export(
            self.exporter, no_export, self._folder, "", eval_result=best, is_the_final_export=False
        )

    def run(self, checkpoint: Checkpoint, metrics: dict[str, Any], ending: Ending | None) -> Any:
        self._drop_unfinished()
        if isinstance(self.exporter, tf.estimator.BestExporter) and (best := self._last_exported()):
            self._restore_best_result(best)  # Another process may have found it.
        estimator = copy.copy(self.estimator)
        for method in ("export_saved_model", "experimental_export_all_saved_models"):
            original = getattr(self.estimator, method)
            step = checkpoint.global_step
            once = functools.partial(self._export_once, original, step, metrics, ending)
            setattr(estimator, method, once)
        result = self.exporter.export(
            estimator=estimator,
            export_path=self._folder,
            checkpoint_path=checkpoint.path,
            eval_result=metrics,
            is_the_final_export=ending is not None,
        )
        self._drop_unfinished()  # The exporter may have moved its export elsewhere.
        return result

    def _drop_unfinished(self) -> None:
        """Deletes an export that a killed process left partly copied, and its ledger record."""
        for step in self.ledger.exported_steps(self._name)[-1:]:
            broken = [path for path in self._paths(step) if not storage.holds_model(path)]
            for path in broken:
                self._remove_copied_files(path)
            if broken and len(broken) == len(self._paths(step)):
                self.ledger.forget_exports(self._name, step)

    def _remove_copied_files(self, export_dir: str) -> None:
        def is_unchanged(name: str, size: int) -> bool:
            path = os.path.join(export_dir, name)
            return not storage.exists(path) or storage.stat(path).size == size

        sizes = self.ledger.export_contents(self._name).get(self._relative(export_dir), {})
        storage.remove_files(export_dir, [n for n, size in sizes.items() if is_unchanged(n, size)])

    def _record_contents(self, staged: str, target: str) -> None:
        base = os.path.dirname(self._relative(target))
        earlier = self.ledger.export_contents(self._name)
        contents = {path: earlier[path] for path in earlier if os.path.dirname(path) != base}
        stats = storage.stats_under(staged)
        contents[self._relative(target)] = {name: stat.size for name, stat in stats.items()}
        self.ledger.record_export_contents(self._name, contents)

    def _last_exported(self) -> dict[str, Any] | None:
        """Returns the metrics of the newest export, made with estrata or plain tf.estimator."""
        for step in reversed(self.ledger.exported_steps(self._name)):
            metrics = self.ledger.evaluation(step, self.eval_name)
            if metrics and self._is_export_complete(step):
                return metrics
        versions = sorted(filter(str.isdecimal, storage.list_folder(self._folder)), key=int)
        for export_dir in [os.path.join(self._folder, version) for version in reversed(versions)]:
            if storage.holds_model(export_dir):
                weights = os.path.join(paths.literal(export_dir), "variables", "variables")
                step = tf.train.load_variable(weights, tf.compat.v1.GraphKeys.GLOBAL_STEP)
                logged = read_eval_metrics(self.estimator.eval_dir(self.eval_name))
                return logged[step] | {"global_step": step} if step in logged else None
        return None

    def _stage(self) -> tempfile.TemporaryDirectory[str]:
        """Makes a staging folder on a real disk, since Estimator renames the folder it exports."""
        if not storage.renames_atomically(self.scratch):
            return tempfile.TemporaryDirectory()
        storage.make_folder(self.scratch)
        return tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True)

    def _export_once(
        self,
        original_export: Callable[..., bytes],
        global_step: int,
        metrics: dict[str, Any],
        ending: Ending | None,
        export_dir_base: str | bytes,
        *args: Any,
        **kwargs: Any,
    ) -> bytes:
        """Replaces an export method: stages and publishes the export, unless it already exists."""
        base = os.fsdecode(export_dir_base)
        versions = self.ledger.exports(self._name, global_step)
        if self._relative(base) not in versions:
            # The final export is named by the time training ended, so all processes agree on it.
            stamp = ending.time if ending else int(time.time())
            taken = [int(name) for name in storage.list_folder(base) if name.isdecimal()]
            versions[self._relative(base)] = str(max([stamp, *(v + 1 for v in taken)]))
        target = os.path.join(base, versions[self._relative(base)])
        if not storage.holds_model(target):
            with self._stage() as stage:
                staged = os.fsdecode(original_export(stage, *args, **kwargs))
                if isinstance(self.exporter, PostprocessingExporter):
                    self.exporter.postprocess(staged, self.report_progress)
                else:
                    recorded_metrics.write(staged, {self.eval_name or "": metrics})
                self._record_contents(staged, target)
                self.ledger.record_exports(self._name, global_step, versions)
                if not storage.holds_model(target):
                    publish(staged, target)
        return target.encode()
