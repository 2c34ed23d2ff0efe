import pydantic
import pytest

from estrata.errors import JobError
from trainer.job import load_job

MINIMAL = "data: {train: rows.csv, label: y}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
    return load_job(str(tmp_path / "job.yaml"), overrides)


def test_paths_are_relative_to_the_file_and_uris_are_kept(tmp_path):
    job = load(tmp_path, "data: {train: [a/*.csv, 'gs://b/c.csv'], label: y}")
    assert job.data.train == (f"{tmp_path}/a/*.csv", "gs://b/c.csv")


def test_a_job_cannot_be_changed(tmp_path):
    with pytest.raises(pydantic.ValidationError):
        load(tmp_path, MINIMAL).data.label = ("z",)


def test_names_that_yaml_would_convert_stay_text(tmp_path):
    job = load(
        tmp_path, "data: {train: a.csv, label: no, ignore: [007, on, 1.50], label_map: {1.0: 1}}"
    )
    assert (job.data.label, job.data.ignore) == (("no",), ("007", "on", "1.50"))
    assert job.data.label_map == {"1.0": "1"}


def test_a_file_from_notepad_with_an_empty_section_loads(tmp_path):
    assert (
        load(tmp_path, "\ufeff" + MINIMAL.replace("\n", "\r\n") + "train:\r\n").train.epochs is None
    )


def test_overrides_are_typed_and_one_length_replaces_the_other(tmp_path):
    job = load(
        tmp_path,
        MINIMAL + "train: {epochs: 3}",
        "train.max_steps=7",
        "model.hidden_units=[8, 4]",
        "model.params.rate=0.5",
    )
    assert (job.train.epochs, job.train.max_steps) == (None, 7)
    assert (job.model.hidden_units, job.model.params) == ((8, 4), {"rate": 0.5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {train: a.csv, lable: y}", "unknown key 'data.lable'. Did you mean 'label'?"),
        (MINIMAL + "trian: {epochs: 1}", "Did you mean 'train'?"),
        (MINIMAL + "batch_size: 4", "Did you mean 'train.batch_size'?"),
        ("data: {train: a.csv}", "data.label is required"),
        (
            MINIMAL + "train: {batch_size: 0}",
            "train.batch_size: input should be greater than 0, not '0'",
        ),
        (MINIMAL + "train: {epochs: 1, max_steps: 2}", "epochs or max_steps, not both"),
        (MINIMAL + "seed: 1\nseed: 2", "line 3: 'seed' is set twice"),
        ("data: {train: a.csv, label: y, ignore: y}", "data.label and in data.ignore"),
        ("data: [", "line 1"),
        ("just text", "is not a job file"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(JobError) as error:
        load(tmp_path, text)
    assert message in str(error.value)
