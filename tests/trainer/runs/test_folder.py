"""Nothing of the user's is lost, and only what changed is done again."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from estrata.errors import EstrataError, JobError
from estrata.lifecycle.coordination.ledger import Ledger
from tests.support import (
    ESTRATA,
    export_of,
    prepare,
    processes_using,
    result_of,
    trips,
    wait_for,
    write_job,
)
from tests.trainer.model.test_model import train, weights
from trainer.commands.__main__ import app
from trainer.frames import fit

MINE = b"The user's own.\n"
RECORD = ".estrata/written.json"
CLOUD = ["--set", "cloud.output=/jobs", "--set", "cloud.image=image", "--kind", "tfjob"]


def command(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def put(path, content=MINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def copy_of(source, target):
    """With new time stamps, as `cp -r` gives."""
    shutil.copytree(source, target, copy_function=shutil.copy, dirs_exist_ok=True)
    return target / "job.yaml", target / "run"


@pytest.fixture
def done(finished, tmp_path):
    return copy_of(finished("regression"), tmp_path)


def test_files_added_after_a_failed_preparation_survive_the_next(tmp_path):
    job = write_job(tmp_path, trips(100), data={"eval": "eval/test.csv"})
    with pytest.raises(EstrataError, match="no column 'absent'"):
        command(
            "prepare", job, "--job-dir", tmp_path, "--set=data.eval=", "--set=data.label=absent"
        )
    rows = put(tmp_path / "eval/test.csv", trips(40).to_csv(index=False).encode())
    report = put(tmp_path / "report.html")
    command("prepare", job, "--job-dir", tmp_path)
    assert (len(pd.read_csv(rows)), report.read_bytes()) == (40, MINE)
    before = contents(tmp_path / "prepared")
    with pytest.raises(JobError, match=r"'report.html', which is not estrata's"):
        command("run", job, "--job-dir", tmp_path, "--restart", "--set=seed=1")
    assert contents(tmp_path / "prepared") == before


@pytest.mark.parametrize("has_record", [True, False])
def test_restart_removes_the_whole_run_and_nothing_else(done, has_record):
    job, run = done
    if not has_record:
        (run / RECORD).unlink()
    names = ["eval/a.csv", "export/final/1/saved_model.pb", "model.ckpt-best", "prepared/.a"]
    names += ["events.out.tfevents.1.mine", ".estrata/a", "prepared/train/a.bin"]
    mine = {put(run / name) for name in names} | {put(export_of(run) / "variables/notes")}
    command("prepare", job, "--job-dir", run, "--restart", "--set=seed=1")
    assert {path.read_bytes() for path in mine} == {MINE}
    left = {run / name for name in contents(run)} - mine
    assert {path.relative_to(run).parts[0] for path in left} == {
        ".estrata",
        "logs",
        "prepared",
        "settings.yaml",
    }


def test_a_file_that_the_user_replaced_is_theirs(done):
    job, run = done
    edited = put(run / "report.html", (run / "report.html").read_bytes().replace(b"fare", b"FARE"))
    command("prepare", job, "--job-dir", run, "--restart")
    assert b"FARE" in edited.read_bytes()
    assert not (run / "result.json").exists()


PLACES = [
    *("", "prepared", "prepared/train", "prepared/eval", "prepared/scratch", "eval", "logs"),
    *("export", "export/final", "export/final/7", "input/train", "partitions", ".estrata", ".a"),
]
NAMES = ["notes.txt", ".hidden", "test.csv", "model.ckpt-best", "events.out.tfevents.1.a", "part-1"]
LOOK_ALIKES = [
    *("report.html", "result.json", "result-full.json", "settings.yaml", "checkpoint", "eval"),
    *("model.ckpt-300.index", "prepared/manifest.json", "prepared/sample.parquet", "search.json"),
    *("prepared/sample-final.parquet", "prepared/train/shard-00000.bin", "logs/chief.log"),
    *("prepared/eval/part-00007.parquet", "results.csv", "results.nc"),
]
_anywhere = st.builds(Path, st.sampled_from(PLACES), st.sampled_from(NAMES)).map(str)
_files = st.lists(st.one_of(_anywhere, _anywhere, st.sampled_from(LOOK_ALIKES)), max_size=5)
_flags = st.sets(
    st.sampled_from(
        ["--restart", "--set=seed=1", "--set=eval.sample_size=50", "--set=data.label=absent"]
    ),
    max_size=2,
).map(sorted)
QUICK = ["prepare", "prepare", "prepare", "init", "spec", "predict", "evaluate"]
MADE = dict.fromkeys(["run", "tune", "fit"], "result.json") | {
    "prepare": "prepared/manifest.json",
    "search": "results.csv",
    "evaluate": "result-full.json",
}


def sequences(verbs, most):
    return st.lists(st.tuples(_files, st.sampled_from(verbs), _flags), min_size=2, max_size=most)


def is_valid(run, verb, flags, trained_by):
    """Whether the command must succeed, if no file of the user's has a name that estrata uses."""
    owner = run / ".estrata/command.json"
    if owner.exists() and (json.loads(owner.read_text()) == "search") != (verb == "search"):
        return False
    if verb == "evaluate":
        return (run / "result.json").exists()
    if verb in ("fit", "search"):
        return True
    keeps_model = (run / "checkpoint").exists() and "--restart" not in flags
    is_other_model = keeps_model and trained_by != model_of(verb, flags)
    return not is_other_model and "--set=data.label=absent" not in flags


def model_of(verb, flags):
    return verb.replace("prepare", "run"), "--set=seed=1" in flags


def play(finished, tmp_path, start, steps):
    job, run = copy_of(finished("regression"), folder := Path(tempfile.mkdtemp(dir=tmp_path)))
    if start == "empty":
        shutil.rmtree(run)
    elif start == "unrecorded":
        (run / RECORD).unlink()
    mine = {path: path.read_bytes() for path in (job, folder / "train.csv", folder / "eval.csv")}
    rows, model = folder / "eval.csv", finished("regression") / "run"
    quick = ["--set=eval.slices=", "--set=data.eval=", "--set=train.epochs=1"]
    quick += ["--set=search.trials=1"]
    writers = {
        "init": ["init", rows, "--label", "fare", "--force"],
        "spec": ["cloud", "spec", job, *CLOUD],
        "predict": ["predict", model, rows],
    }

    def in_folder(verb, flags):
        if verb == "fit":
            short = {"train": {"max_steps": 10}}
            fit(trips(60)[["shared", "fare"]], "fare", run, settings=short, restart=True)
            return
        arguments = {
            "search": ["search", job, *quick, "--set=search.partition=size"],
            "tune": ["search", job, *quick, *flags],
            "evaluate": ["evaluate", "--full"],
        }
        command(*arguments.get(verb, [verb, job, *flags]), "--job-dir", run)

    trained_by = model_of("run", [])
    for names, verb, flags in steps:
        for name in names:
            with contextlib.suppress(OSError):  # A file cannot also be a folder.
                mine[put(run / name)] = MINE
        in_the_way = [
            Path(name).name for name in [*LOOK_ALIKES, "trials.csv"] if run / name in mine
        ]
        if verb in writers:
            with pytest.raises(JobError, match=r"left alone|overwrite the data"):
                command(*writers[verb], "-o", list(mine)[-1])
            command(*writers[verb], "-o", output := folder / f"{verb}.out")
            assert output.stat().st_size
        else:
            must_succeed = is_valid(run, verb, flags, trained_by)
            try:
                in_folder(verb, flags)
            except EstrataError as error:
                causes = [*in_the_way, "damaged"] if in_the_way else []
                assert not must_succeed or any(cause in str(error) for cause in causes)
            else:
                assert must_succeed or in_the_way
                assert (run / MADE[verb]).read_bytes() != MINE
                if verb in ("run", "tune", "fit"):
                    trained_by = model_of(verb, flags)
        # The one exception: what is left of a damaged settings.yaml is kept beside it.
        for aside in run.glob("settings.yaml.damaged-*"):
            if aside not in mine:
                mine[aside] = mine.pop(run / "settings.yaml")
        assert {path: path.read_bytes() for path in mine} == mine


STARTS = st.sampled_from(["empty", "finished", "unrecorded"])
EVERYWHERE = [str(Path(place, name)) for place in PLACES for name in NAMES]


@settings(max_examples=12)
@given(STARTS, sequences(QUICK, 4))
@example("finished", [(EVERYWHERE, "evaluate", []), ([], "prepare", ["--restart", "--set=seed=1"])])
def test_no_sequence_of_commands_changes_a_foreign_file(finished, tmp_path, start, steps):
    play(finished, tmp_path, start, steps)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.explicit, Phase.generate])  # Shrinking takes minutes.
@given(STARTS, sequences(["run", "run", "fit", "search", *QUICK], 3))
@example("unrecorded", [(EVERYWHERE, "run", ["--restart"]), ([], "fit", [])])
@example("empty", [(EVERYWHERE, "search", []), (["results.nc"], "search", [])])
@example("empty", [(["trials.csv"], "tune", []), ([], "tune", ["--restart"])])
def test_nor_does_any_sequence_that_trains(finished, tmp_path, start, steps):
    play(finished, tmp_path, start, steps)


@pytest.mark.slow
def test_a_killed_run_resumes_under_other_harmless_settings_to_the_same_model(tmp_path):
    job = write_job(tmp_path, trips(300), train={"max_steps": 6000, "checkpoint_steps": 150})
    run = tmp_path / "run"
    with subprocess.Popen([*ESTRATA, "run", job, "--job-dir", run]) as process:
        try:
            wait_for((run / "checkpoint").exists, "a checkpoint")
        finally:
            process.kill()
    wait_for(lambda: not processes_using(tmp_path), "the roles to end")
    mine = put(run / "eval/notes.txt")
    changed = ["train.checkpoint_steps=2000", "eval.sample_size=20", "eval.slices=size"]
    command("run", job, "--job-dir", run, *(f"--set={setting}" for setting in changed))
    assert "Restoring parameters" in (run / "logs/chief.log").read_text()
    assert result_of(run)["rows"]["sample"] == 20
    command("run", job, "--job-dir", tmp_path / "unbroken")
    for name in ("served_weights", "best_weights"):
        assert np.array_equal(weights(run, name), weights(tmp_path / "unbroken", name))
    command("prepare", job, "--job-dir", run, "--restart")
    assert [*run.glob("*.ckpt-*"), *run.glob("export"), *run.glob("eval/*")] == [mine]


def test_checkpoints_have_no_say_in_the_weights_that_are_served(tmp_path):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=list("abcy"))
    job = write_job(tmp_path, noise, "y", train={"max_steps": 300, "learning_rate": 0.02})
    for steps in (30, 1000):
        train(job, tmp_path / str(steps), f"train.checkpoint_steps={steps}")
    for name in ("served_weights", "best_weights"):
        assert np.array_equal(weights(tmp_path / "30", name), weights(tmp_path / "1000", name))


def test_a_finished_run_takes_other_steps_a_run_and_keeps_each_trainers_place(done):
    job, run = done
    before = contents(run)
    step, (runs,) = Ledger(str(run)).positions(10**9)
    command("run", job, "--job-dir", run, "--set=train.steps_per_run=20")
    changed = {name for name, content in contents(run).items() if before.get(name) != content}
    assert {name for name in changed if not name.startswith(".estrata")} == {"settings.yaml"}
    assert Ledger(str(run)).positions(step) == (step, [runs * 5])


@pytest.mark.slow
def test_another_sample_keeps_the_model_and_equals_a_fresh_draw(done, tmp_path):
    job, run = done
    changed = ["eval.sample_size=200", "eval.slices=size"]
    kept = [contents(run / name) for name in ("export", "prepared/train")]
    report = (run / "report.html").read_bytes()
    with pytest.raises(EstrataError, match="no column 'absent'"):
        command("run", job, "--job-dir", run, "--set=eval.slices=absent")
    assert (run / "report.html").read_bytes() == report
    command("run", job, "--job-dir", run, *(f"--set={setting}" for setting in changed))
    assert [contents(run / name) for name in ("export", "prepared/train")] == kept
    assert (result_of(run)["rows"]["sample"], list(result_of(run)["slices"])) == (200, ["size"])
    assert (run / "report.html").read_bytes() != report
    prepare(job, tmp_path / "fresh", changed)
    for name in ("sample.parquet", "train/shard-00000.bin"):
        assert (run / "prepared" / name).read_bytes() == (
            tmp_path / "fresh/prepared" / name
        ).read_bytes()


def test_a_sample_that_steers_training_belongs_to_the_model(tmp_path):
    job = write_job(tmp_path, trips(100), train={"max_steps": 5}, eval={"stop_after": 2})
    train(job, tmp_path / "run")
    for setting in ("eval.sample_size", "train.checkpoint_steps"):
        with pytest.raises(JobError, match=f"{setting} was the default and is now 15"):
            prepare(job, overrides=[f"{setting}=15"])


def test_no_output_replaces_data_a_job_file_or_a_model(done, tmp_path):
    job, run = done
    rows, before = tmp_path / "eval.csv", contents(tmp_path)
    ours = [run / "result.json", run / "settings.yaml", export_of(run) / "saved_model.pb"]
    for target in [rows, tmp_path / "train.csv", *ours, job]:
        for arguments in (["predict", run, rows], ["cloud", "spec", job, *CLOUD]):
            with pytest.raises(JobError, match=target.name):
                command(*arguments, "-o", target)
        if target != job:
            with pytest.raises(JobError, match=target.name):
                command("init", rows, "--label", "fare", "--force", "-o", target)
    assert contents(tmp_path) == before
    for _ in range(2):
        command("predict", run, rows, "-o", tmp_path / "out.csv")
        command("predict", run, rows, "-o", tmp_path / "out.parquet")
        command("cloud", "spec", job, *CLOUD, "-o", tmp_path / "spec.yaml")
    command("init", rows, "--label", "fare", "--force", "-o", job)
    assert job.read_text().startswith("# An estrata job")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "given_settings"),
    [
        ("search", ["model.hidden_units=4"]),
        ("search", ["search.partition=size", "eval.slices=size"]),
        ("search", ["train.batch_size=8"]),
        ("search", ["search.partition=size", "train.checkpoint_steps=8"]),
        ("search", ["search.validation=random"]),
        ("search", ["model.model_fn=a.b:c"]),
        ("search", ["model.numbers=embedded", "search.scaling=minmax"]),
        ("run", ["model.params.width=8"]),
        ("prepare", ["model.model_fn=a.b:c", "model.dropout=0.5"]),
        ("prepare", ["data.eval=job.yaml", "data.eval_fraction=0.5"]),
        ("spec", ["model.model_fn=a.b:c", "train.steps_per_run=5"]),
        ("spec", ["cloud.tuning={metric: r2, parameters: {seed: {values: [1, 2]}}}"]),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(tmp_path, verb, given_settings):
    job = write_job(tmp_path, trips(50))
    arguments = [verb, job, "--job-dir", tmp_path / "run"]
    if verb == "spec":
        arguments = ["cloud", "spec", job, *CLOUD]
    name = ".".join(given_settings[-1].partition("=")[0].split(".")[:2])
    with pytest.raises(JobError, match=f"{name} does nothing"):
        command(*arguments, *(f"--set={setting}" for setting in given_settings))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_search_takes_inits_job_file_and_needs_no_record(tmp_path):
    trips(100)[["distance (km)", "fare"]].assign(city="a").to_csv(
        rows := tmp_path / "rows.csv", index=False
    )
    job, run = tmp_path / "job.yaml", tmp_path / "run"
    command("init", rows, "--label", "fare", "-o", job)
    arguments = ["search", job, "--job-dir", run, "--set=search.trials=1"]
    arguments += ["--set=search.partition=city"]
    command(*arguments)
    (model,) = run.glob("partitions/*/model")
    mine = put(model / "notes.txt")
    (model / "saved_model.pb").unlink()
    (run / RECORD).unlink()
    command(*arguments)
    assert (mine.read_bytes(), (model / "saved_model.pb").exists()) == (MINE, True)
    for damage in (b"{}", b"[1]", b'{"form'):
        put(run / "search.json", damage)
        for again in (arguments, ["predict", run, rows, "-o", "-"]):
            with pytest.raises(JobError, match=r"search.json is damaged"):
                command(*again)


@pytest.mark.parametrize("has_record", [True, False])
def test_damaged_settings_do_not_block_a_restart(done, has_record):
    job, run = done
    put(run / "settings.yaml", b"data: [\xff")
    if not has_record:
        (run / RECORD).unlink()
    with pytest.raises(JobError, match=r"settings.yaml is damaged.*--restart"):
        command("prepare", job, "--job-dir", run)
    command("prepare", job, "--job-dir", run, "--restart")
    assert (run / "settings.yaml").read_text().startswith("data:\n")
    assert [path.read_bytes() for path in run.glob("settings.yaml.*")] == [b"data: [\xff"]


@pytest.mark.parametrize("name", ["result.json", "prepared/manifest.json"])
def test_a_record_that_is_damaged_or_lacks_a_field_is_named(done, name):
    job, run = done
    whole = json.loads((run / name).read_text())
    # A folder of release 0.1.0 is whole without the fields that came later.
    needed = {
        "task",
        "labels",
        "global_step",
        "export_dir",
        "rows",
        "metrics",
        "baseline",
        "slices",
    }
    needed |= {"drift", "settings", "sources", "table", "statistics", "shard_rows", "eval_files"}
    needed |= {"design", "strata"}
    lacking = [{k: v for k, v in whole.items() if k != key} for key in needed & whole.keys()]
    for damage in [*map(json.dumps, [*lacking, {}, [1], whole | {"rows": {}}]), '{"form']:
        (run / name).write_text(damage)
        for arguments in (["run", job, "--restart"], ["evaluate"]):
            with pytest.raises(JobError, match=f"{name}.* damaged"):
                command(*arguments, "--job-dir", run)


@pytest.mark.slow
def test_fit_keeps_only_the_rows_of_the_run_that_the_folder_holds(tmp_path):
    first, second = (trips(60, seed)[["distance (km)", "fare"]] for seed in (0, 1))
    options = {"label": "fare", "job_dir": tmp_path, "settings": {"train": {"max_steps": 10}}}

    def stored_fares():
        return [list(pd.read_parquet(p)["fare"]) for p in tmp_path.glob("input/*/*/*.parquet")]

    result = fit(first, **options)
    with pytest.raises(JobError, match="other data"):
        fit(second, **options)
    assert stored_fares() == [list(first["fare"])]
    assert fit(first, **options) == result
    fit(second, restart=True, **options)
    assert stored_fares() == [list(second["fare"])]


def test_a_folder_behind_a_uri_keeps_the_same_record(done):
    job, run = done
    mine = put(run / "prepared/train/notes.txt")
    command("prepare", job, "--job-dir", f"file://{run}", "--restart", "--set=seed=1")
    command("prepare", job, "--job-dir", f"file://{run}", "--set=seed=2")
    assert json.loads((run / "prepared/manifest.json").read_text())["settings"]["seed"] == 2
    assert (mine.read_bytes(), list(run.glob("model.ckpt-*"))) == (MINE, [])
