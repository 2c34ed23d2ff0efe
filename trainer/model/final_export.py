"""The export of a job whose final figures come from every evaluation row."""

import base64
import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.evaluation.thresholds import Chooser
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.evaluator.shares import MeasuringExporter, Record
from trainer.data import stored
from trainer.data.manifest import Manifest
from trainer.model import inputs
from trainer.model.encoding import Columns, as_arrays
from trainer.model.export import RecordingExporter
from trainer.runs.final import FinalPass, Score, values_of

Scores = Callable[[Columns, tf.estimator.RunConfig], tf.Tensor]
_BATCH_ROWS, _BATCH_CELLS = 4096, 1 << 20


class ExactExporter(RecordingExporter, MeasuringExporter):
    """Scores rows in the form that training reads, which spares turning them into text and back."""

    def __init__(
        self,
        manifest: Manifest,
        profile_path: str,
        final_pass: FinalPass,
        scores: Scores,
        rule: Chooser | float | None,
        validation_scores: Callable[[], tf.Tensor] | None = None,
    ) -> None:
        super().__init__(manifest, profile_path)
        self._pass, self._scores, self._rule = final_pass, scores, rule
        self._validation_scores = validation_scores

    @property
    def is_worth_sharing(self) -> bool:
        return self._manifest.eval_files > 1

    @contextlib.contextmanager
    def _scorer(
        self, config: tf.estimator.RunConfig, checkpoint_path: str, keep_going: Callable[[], None]
    ) -> Iterator[Score]:
        schema, statistics = self._manifest.table, self._manifest.statistics
        batch = min(_BATCH_ROWS, max(_BATCH_CELLS // schema.cells_per_row, 64))
        with tf.Graph().as_default():
            tf.compat.v1.set_random_seed(config.tf_random_seed)
            tf.compat.v1.train.create_global_step()
            specs = inputs.array_specs(schema)[: len(Columns._fields)]
            fed = tf.nest.map_structure(
                lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape), Columns(*specs)
            )
            threshold = tf.compat.v1.placeholder_with_default(0.5, [])
            head: Any = schema.head
            if self._rule is not None:
                head = dataclasses.replace(head, threshold=threshold)
            outputs = head.predictions(self._scores(fed, config))
            left_out = self._validation_scores() if self._validation_scores else None
            session = tf.compat.v1.train.ChiefSessionCreator(
                config=config.session_config, checkpoint_filename_with_path=checkpoint_path
            ).create_session()

        def run(rows: stored.Stored, more: dict[tf.Tensor, float]) -> dict[str, np.ndarray]:
            pieces = []
            for start in range(0, len(rows.records), batch):
                keep_going()
                arrays = as_arrays(rows.take(slice(start, start + batch)))[:-1]
                feed = dict(zip(tf.nest.flatten(fed), tf.nest.flatten(arrays), strict=True))
                pieces.append(session.run(outputs, feed | more))
            return {name: np.concatenate([piece[name] for piece in pieces]) for name in outputs}

        with contextlib.closing(session):
            chosen = self._rule
            if isinstance(chosen, Chooser):  # As the evaluator does, for the export.
                if chosen.are_held_out and left_out is not None:
                    chosen = chosen(session.run(left_out))
                else:
                    chosen = chosen(run(chosen.rows, {})[head.scores_output])
            told = {} if chosen is None else {threshold: chosen}
            yield lambda rows: run(stored.encode(schema, statistics, rows), told)

    def measure(
        self,
        estimator: tf.estimator.Estimator,
        checkpoint: Checkpoint,
        keep_going: Callable[[], None],
        index: int,
        count: int,
    ) -> Record:
        with self._scorer(estimator.config, checkpoint.path, keep_going) as score:
            totals = pickle.dumps(self._pass.share(score, index, count))
            evidence = None if index else self._pass.evidence(score)
        return {"totals": base64.b64encode(totals).decode(), "evidence": evidence}

    def receive(self, checkpoint: Checkpoint, records: Sequence[Record]) -> None:
        shares = (pickle.loads(base64.b64decode(record["totals"])) for record in records)
        self._figures = self._pass.figures(shares)
        self._pass.note(checkpoint.global_step, self._figures, records[0]["evidence"])

    def final_figures(self, of_sample: dict[str, Any]) -> tuple[dict[str, Any], int]:
        return of_sample | values_of(self._figures), self._manifest.rows.eval
