"""Runs any `Exporter` so that each export happens once and appears whole, across restarts."""

import abc
import contextlib
import copy
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.early_stopping import read_eval_metrics

from estrata import storage
from estrata.lifecycle.coordination import paths
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger

_PROGRESS_SECS = 0.2


class AmendingExporter(tf.estimator.Exporter):
    """An exporter that changes its SavedModel while that is staged, before anyone can see it."""

    @abc.abstractmethod
    def amend(self, staged_dir: str) -> None: ...


@contextlib.contextmanager
def _reporting_progress(report: Callable[[], None]) -> Iterator[None]:
    """Keeps the chief from taking this process for stuck, during work that has no batches."""
    done = threading.Event()

    def keep_reporting() -> None:
        while not done.wait(_PROGRESS_SECS):
            report()

    threading.Thread(target=keep_reporting, name="estrata-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def publish(staged: str, target: str) -> None:
    """Moves a SavedModel into place. Where it must be copied, `saved_model.pb` goes last."""
    can_rename = storage.renames_atomically(staged) and storage.renames_atomically(target)
    if can_rename and not storage.exists(target):
        storage.make_folder(os.path.dirname(target))
        os.rename(staged, target)
        return
    storage.copy_model(staged, target)
    storage.remove(staged)


class Exporters:
    """The exporters of one `EvalSpec`. The ledger records each export before it is published."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.EvalSpec,
        ledger: Ledger,
        scratch: str,
        report_progress: Callable[[], None],
    ) -> None:
        self._report_progress = report_progress
        self._estimator, self._exporters, self._name = estimator, spec.exporters, spec.name
        self._returned: dict[tuple[str, int], Any] = {}
        self._ledger, self._scratch = ledger, scratch

    def _paths(self, exporter: tf.estimator.Exporter, global_step: int) -> list[str]:
        versions = self._ledger.exports(exporter.name, global_step)
        return [self._resolve(os.path.join(base, version)) for base, version in versions.items()]

    def _resolve(self, path: str) -> str:
        return path if storage.is_remote(path) else os.path.join(self._ledger.model_dir, path)

    def _relative(self, path: str) -> str:
        """Paths are stored relative to the model folder, so that it can be moved."""
        inside = os.path.join(self._ledger.model_dir, "")
        return path.removeprefix(inside) if path.startswith(inside) else storage.absolute(path)

    def unfinished(self, ending: Ending) -> list[tf.estimator.Exporter]:
        """The exporters that have not seen the final checkpoint, or whose last export is gone."""
        concluded = self._ledger.conclusion(ending.global_step)

        def is_concluded(exporter: tf.estimator.Exporter) -> bool:
            if exporter.name not in concluded:
                return False
            if (result := concluded[exporter.name]) and not storage.exists(self._resolve(result)):
                return False
            last_step = self._ledger.exported_steps(exporter.name)[-1:]
            return all(
                storage.holds_model(path)
                for step in last_step
                for path in self._paths(exporter, step)
            )

        return [exporter for exporter in self._exporters if not is_concluded(exporter)]

    def results(self, ending: Ending) -> list[Any]:
        """What each exporter returned at the end; or its path, if another process ran it."""
        concluded, results = self._ledger.conclusion(ending.global_step), []
        for exporter in self._exporters:
            path = concluded[exporter.name]
            stored = path and self._resolve(path).encode()
            results.append(self._returned.get((exporter.name, ending.global_step), stored))
        return results

    def run(self, checkpoint: Checkpoint, metrics: dict[str, Any]) -> None:
        for exporter in self._exporters:
            self._run(exporter, checkpoint, metrics, ending=None)

    def conclude(self, checkpoint: Checkpoint, metrics: dict[str, Any], ending: Ending) -> None:
        """Gives the final checkpoint to each exporter that has not finished with it."""
        results = self._ledger.conclusion(ending.global_step)
        for exporter in self.unfinished(ending):
            result = self._run(exporter, checkpoint, metrics, ending)
            if result is not None:
                self._returned[exporter.name, ending.global_step] = result
            else:  # BestExporter returns None for a checkpoint that it had exported before the end.
                result = next(iter(self._paths(exporter, ending.global_step)), None)
            path = os.fsdecode(result) if isinstance(result, bytes | str | os.PathLike) else ""
            results[exporter.name] = self._relative(path) if path and storage.exists(path) else None
            self._ledger.record_conclusion(ending.global_step, results)

    def _run(
        self,
        exporter: tf.estimator.Exporter,
        checkpoint: Checkpoint,
        metrics: dict[str, Any],
        ending: Ending | None,
    ) -> Any:
        self._drop_unfinished(exporter)
        if isinstance(exporter, tf.estimator.BestExporter):
            self._restore_best_result(exporter)
        estimator = copy.copy(self._estimator)
        for method in ("export_saved_model", "experimental_export_all_saved_models"):
            stock = getattr(self._estimator, method)
            setattr(
                estimator,
                method,
                self._export_once(stock, exporter, checkpoint.global_step, ending),
            )
        result = exporter.export(
            estimator=estimator,
            export_path=os.path.join(self._ledger.model_dir, "export", exporter.name),
            checkpoint_path=checkpoint.path,
            eval_result=metrics,
            is_the_final_export=ending is not None,
        )
        self._drop_unfinished(exporter)  # It may have moved its export elsewhere.
        return result

    def _drop_unfinished(self, exporter: tf.estimator.Exporter) -> None:
        """Removes what a killed process had copied of its export, and the record of it."""
        for step in self._ledger.exported_steps(exporter.name)[-1:]:
            broken = [path for path in self._paths(exporter, step) if not storage.holds_model(path)]
            for path in broken:
                self._remove_own_files(exporter, path)
            if broken and len(broken) == len(self._paths(exporter, step)):
                self._ledger.forget_exports(exporter.name, step)

    def _remove_own_files(self, exporter: tf.estimator.Exporter, export_dir: str) -> None:
        def is_unchanged(name: str, size: int) -> bool:
            path = os.path.join(export_dir, name)
            return not storage.exists(path) or storage.stat(path).size == size

        sizes = self._ledger.export_contents(exporter.name).get(self._relative(export_dir), {})
        storage.remove_files(export_dir, [n for n, size in sizes.items() if is_unchanged(n, size)])

    def _record_contents(self, exporter: tf.estimator.Exporter, staged: str, target: str) -> None:
        base = os.path.dirname(self._relative(target))
        earlier = self._ledger.export_contents(exporter.name)
        contents = {path: earlier[path] for path in earlier if os.path.dirname(path) != base}
        contents[self._relative(target)] = {
            name: storage.stat(os.path.join(staged, name)).size
            for name in storage.files_under(staged)
        }
        self._ledger.record_export_contents(exporter.name, contents)

    def _last_exported(self, exporter: tf.estimator.Exporter, base: str) -> dict[str, Any] | None:
        """The metrics of the newest model that it has exported, under estrata or under stock."""
        for step in reversed(self._ledger.exported_steps(exporter.name)):
            metrics = self._ledger.evaluation(step, self._name)
            if metrics and all(map(storage.holds_model, self._paths(exporter, step))):
                return metrics
        versions = sorted(filter(str.isdecimal, storage.list_folder(base)), key=int)
        for export_dir in [os.path.join(base, version) for version in reversed(versions)]:
            if storage.holds_model(export_dir):
                weights = os.path.join(paths.literal(export_dir), "variables", "variables")
                step = tf.train.load_variable(weights, tf.compat.v1.GraphKeys.GLOBAL_STEP)
                logged = read_eval_metrics(self._estimator.eval_dir(self._name))
                return logged[step] | {"global_step": step} if step in logged else None
        return None

    def _restore_best_result(self, exporter: tf.estimator.BestExporter) -> None:
        """Tells a `BestExporter` the best result so far, which another process may have found."""
        base = os.path.join(self._ledger.model_dir, "export", exporter.name)
        if best := self._last_exported(exporter, base):
            no_export = copy.copy(self._estimator)
            no_export.export_saved_model = lambda *args, **kwargs: None
            # Not a subclass's own method, which may do more than export.
            tf.estimator.BestExporter.export(exporter, no_export, base, "", best, False)

    def _stage(self) -> tempfile.TemporaryDirectory[str]:
        """Estimator renames the folder that it exports, so that must be on a real disk."""
        if not storage.renames_atomically(self._scratch):
            return tempfile.TemporaryDirectory()
        storage.make_folder(self._scratch)
        return tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)

    def _export_once(
        self,
        stock_export: Callable[..., bytes],
        exporter: tf.estimator.Exporter,
        global_step: int,
        ending: Ending | None,
    ) -> Callable[..., bytes]:
        """Wraps an export method to stage its export, and to skip one that is already there."""

        def export(export_dir_base: str | bytes, *args: Any, **kwargs: Any) -> bytes:
            base = os.fsdecode(export_dir_base)
            versions = self._ledger.exports(exporter.name, global_step)
            if self._relative(base) not in versions:
                # The final export is named by the ending's time, so all processes agree on it.
                stamp = ending.time if ending else int(time.time())
                taken = [int(name) for name in storage.list_folder(base) if name.isdecimal()]
                versions[self._relative(base)] = str(max([stamp, *(v + 1 for v in taken)]))
            target = os.path.join(base, versions[self._relative(base)])
            if not storage.holds_model(target):
                with self._stage() as stage:
                    staged = os.fsdecode(stock_export(stage, *args, **kwargs))
                    if isinstance(exporter, AmendingExporter):
                        with _reporting_progress(self._report_progress):
                            exporter.amend(staged)
                    self._record_contents(exporter, staged, target)
                    self._ledger.record_exports(exporter.name, global_step, versions)
                    if not storage.holds_model(target):
                        publish(staged, target)
            return target.encode()

        return export
