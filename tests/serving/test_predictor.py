"""`SavedModelPredictor` on files, with other columns beside a model's inputs."""

import pickle

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that, equal_to

from estrata.errors import DataError
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from serving.batch import Predict
from tests.serving.test_any_model import FORMATS, ROWS, parsing, saved, written
from tests.support import export_of, trips
from trainer import frames

LABELLED = [row | {"label": label} for row, label in zip(ROWS, [1.5, None, 0.5], strict=True)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    spec = {"point": tf.io.FixedLenFeature([2], tf.float32)}
    total = lambda point: {"total": tf.reduce_sum(point, 1)}  # noqa: E731
    return {
        "examples": str(parsing(folder / "a", spec, lambda features: total(**features))),
        "named": str(saved(folder / "b", total, point=([None, 2], tf.float32))),
    }


@pytest.mark.parametrize("inputs", ["examples", "named"])
def test_labels_and_slices_come_beside_the_inputs_from_any_format(models, tmp_path, inputs):
    predictor = SavedModelPredictor(models[inputs])
    files = pickle.loads(pickle.dumps(predictor.input_files(other_columns=["label", "zip"])))
    on_a_worker = pickle.loads(pickle.dumps(predictor))
    for kind in FORMATS:
        (batch,) = files.read([str(written(tmp_path, LABELLED, kind))])
        assert batch.predict(on_a_worker)["total"].tolist() == [3, 4.5, 0], kind
        assert batch.rows["label"].cast(pa.float64()).to_pylist() == [1.5, None, 0.5], kind
        assert batch.rows["zip"].to_pylist()[:2] == ["007", "NA"], kind
        with pytest.raises(DataError, match=r"has no (column|feature) 'absent'"):
            list(
                predictor.input_files(other_columns=["absent"]).read(
                    [str(tmp_path / f"rows.{kind}")]
                )
            )
    assert on_a_worker.model is predictor.model


def test_a_predictor_takes_a_table_or_a_frame_and_names_a_bad_row(models):
    for path in models.values():
        predictor = SavedModelPredictor(path)
        rows = pa.table({"point": [[1.0, 2.0], [3.0, 4.0], [5.0]]})
        assert predictor(rows[:2])["total"].tolist() == [3, 7]
        assert predictor(rows[:0])["total"].shape == (0,)
        with pytest.raises(DataError, match=r"Row 3: column 'point' has the shape \(1,\)"):
            predictor(rows)
        assert list(frames.predict(path, rows[:0].to_pandas())) == ["total"]


def test_a_jobs_export_gives_other_columns_from_small_files(finished, tmp_path):
    predictor = SavedModelPredictor(str(export_of(finished("regression") / "run")))
    (label,) = (column.name for column in predictor.schema.labels)
    frame = trips(20, seed=3).assign(shop=[f"00{row}" for row in range(20)])
    paths = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    frame[:12].to_csv(paths[0], index=False)
    frame[12:].to_csv(paths[1], index=False)
    (batch,) = predictor.input_files(other_columns=[label, "shop"]).read(paths)
    np.testing.assert_allclose(batch.rows[label], frame[label])
    assert batch.rows["shop"].to_pylist() == list(frame["shop"])
    assert batch.locate_row(13) == f"{paths[1]}, line 3"
    expected = frames.predict(predictor.path, pd.concat(map(pd.read_csv, paths)))["prediction"]
    np.testing.assert_allclose(batch.predict(predictor)["prediction"].ravel(), expected, 1e-5)


@pytest.mark.parametrize("inputs", ["examples", "named"])
def test_the_beam_step_appends_the_outputs_and_drops_empty_batches(models, inputs):
    rows = pa.record_batch({"id": ["a", "b"], "point": [[1.0, 2.0], [3.0, 4.0]]})
    with beam.Pipeline("FnApiRunner") as pipeline:
        scored = pipeline | beam.Create([rows, rows[:0]]) | Predict(models[inputs])
        found = scored | beam.Map(lambda batch: batch.to_pydict())
        assert_that(found, equal_to([rows.to_pydict() | {"total": [3, 7]}]))
