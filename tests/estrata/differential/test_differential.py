"""Each script gives under estrata what it gives under stock 2.15.1, but for docs/differences.md."""

import inspect
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock

from tests.estrata.differential import hooks, inputs, intended, methods, models
from tests.support import ROOT, estrata, python_with_tensorflow, run, shared

pytestmark = [pytest.mark.slow, pytest.mark.every_tensorflow, pytest.mark.timeout(900)]


def scripts_in(*modules):
    names = []
    for module in modules:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                names.append(f"{module.__name__.rpartition('.')[2]}.{name}")
    return names


SAME = scripts_in(models, inputs, hooks)
METHODS = scripts_in(methods)


def both_sides(folder, names):
    """Returns a function that gives a script's record under stock, and under estrata."""
    pythons = {"stock": python_with_tensorflow("2.15"), "estrata": sys.executable}

    def records_of(side):
        module = "tests.estrata.differential.side"
        path = folder / side / "records.pickle"
        with FileLock(folder / f"{side}.lock"):  # Once, for all test workers.
            if not path.exists():
                run(pythons[side], "-m", module, side, path.parent, *names, cwd=ROOT, timeout=800)
        return pickle.loads(path.read_bytes())

    with ThreadPoolExecutor() as pool:
        sides = list(pool.map(records_of, pythons))

    def pair(name):
        for records in sides:
            if isinstance(records[name], Exception):
                raise records[name]
        return [records[name] for records in sides]

    return pair


@pytest.fixture(scope="module")
def base(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    return folder if worker_id == "master" else folder.parent


@pytest.fixture(scope="module")
def records(base):
    return both_sides(base / "differential", [*SAME, *scripts_in(intended), *METHODS])


def assert_same(stock, ours, where="record"):
    if isinstance(stock, dict):
        assert sorted(stock) == sorted(ours), where
        for key in stock:
            assert_same(stock[key], ours[key], f"{where}[{key!r}]")
    elif isinstance(stock, list | tuple):
        assert len(stock) == len(ours), f"{where}: {stock} and {ours}"
        for place, pair in enumerate(zip(stock, ours, strict=True)):
            assert_same(*pair, f"{where}[{place}]")
    elif np.asarray(stock).dtype.kind == "f":
        np.testing.assert_allclose(ours, stock, rtol=1e-5, atol=1e-6, err_msg=where)
    else:
        np.testing.assert_equal(ours, stock, err_msg=where)


@pytest.mark.parametrize("script", [*SAME, *METHODS])
def test_steps_weights_evaluations_exports_and_results_are_stocks(records, script):
    stock, ours = records(script)
    assert stock["results"][0]["metrics"]["global_step"] > 0
    assert stock["evaluated"]
    assert_same(stock, ours)


def notes(record):
    return record["notes"]


def metric(name):
    return lambda record: record["results"] and (record["results"][-1]["metrics"] or {}).get(name)


def exported_steps(record):
    exports = next(iter(record["exported"].values()), [])
    return [export["weights"]["global_step"] for export in exports]


def error_or(look):
    return lambda record: record["notes"][0].split(",")[0] if record["notes"] else look(record)


# The symptom's number, the script, what to look at, and what that is under stock and estrata.
INTENDED = [
    (1, "chief_with_no_evaluator", exported_steps, [], [20]),
    (3, "input_runs_out", exported_steps, [], [8]),
    (9, "listener_at_step_0", notes, [0, 10, 20], [10, 20]),
    (11, "more_steps_on_the_same_input", notes, [0, 1, 0, 1], [0, 1, 2, 3]),
    (14, "finished_job_again", metric("global_step"), None, 20),
    (15, "worse_model_after_a_restart", exported_steps, [10, 20], [10]),
    (18, "input_context_with_no_strategy", notes, [False], [True]),
    (
        21,
        "new_keras_optimizer",
        error_or(lambda record: record["weights"]["w"].tolist()),
        [[1], [1]],
        "The train_op updates no trainable variable",
    ),
    (21, "train_op_that_counts_no_steps", lambda record: record["weights"]["global_step"], 0, 8),
    (25, "short_last_batch", metric("loss"), 0.5, pytest.approx(1 / 11)),
    (26, "many_rows", lambda record: float(metric("rows")(record)) == 20_000_200, False, True),
    (
        27,
        "empty_evaluation",
        error_or(metric("loss")),
        0,
        "The evaluation input_fn gave no rows",
    ),
    (28, "default_evaluation_steps", metric("rows"), 100, 150),
    (
        None,
        "train_op_that_is_skipped",
        error_or(lambda record: record["weights"]["global_step"]),
        0,
        "TensorFlow skipped the train_op",
    ),
    (None, "hook_that_reads_the_newest_checkpoint", lambda r: notes(r).index(True), 9, 10),
]


@pytest.mark.parametrize(
    ("script", "look", "expected"),
    [pytest.param(row[1], row[2], row[3:], id=f"{row[0]}-{row[1]}") for row in INTENDED],
)
def test_stock_has_the_symptom_and_estrata_has_not(records, script, look, expected):
    assert tuple(map(look, records(f"intended.{script}"))) == expected


ALONE = [
    "checkpoint_input_hook",
    "config_attribute",
    "epoch_loop",
    "exporter_contract",
    "last_reduction",
    "local_variable_zeroed",
    "new_data_skipped",
    "own_saver_hook",
    "seed_in_input_fn",
    "tpu_estimator",
]
# What stock's output and estrata's hold, where they differ on purpose or by chance.
PRINTED = {
    "endless_eval_100": [r"'global_step': 20} \['export/f/\d+'\]"] * 2,
    "every_checkpoint": [r"evaluated \[20, 40, 60, 80, 100, 10\d\] .* is step 60"] * 2,
    "hook_runs_updates": [r"'loss': (0\.00|[\d.]+e-).*'global_step': 100"] * 2,
    "other_eval_spec": [r"test  None \['eval_valid'\]", r"test  {'loss': 12\.\d+.*'eval_test'"],
    "stock_folder_best": [r"export: \[(2\.9|3\.0)\d*, -[\d.]+\]", r"export: \[(2\.9|3\.0)\d*\]"],
}
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


def plain(output):
    """NumPy 2 prints `np.float32(0.5)` where NumPy 1 prints `0.5`."""
    return re.sub(r"np\.\w+\((.*?)\)", r"\1", output)


def case(name):
    return str(shared("cases/drop-in", f"{name}.py"))


@pytest.fixture(scope="module")
def printed(base):
    return both_sides(base / "drop-in-cases", sorted(map(case, {*ALONE, *PRINTED})))


@pytest.mark.parametrize("name", sorted({*ALONE, *PRINTED}))
def test_a_shared_case_prints_what_it_does_under_stock(printed, name):
    outputs = [re.sub(r"\d{10}(?=')", "0", plain(output)) for output in printed(case(name))]
    if name in PRINTED:
        for pattern, output in zip(PRINTED[name], outputs, strict=True):
            assert re.search(pattern, output), output
    else:
        stock, ours = ([NUMBER.sub("#", o), *map(float, NUMBER.findall(o))] for o in outputs)
        assert_same(stock, ours)


PS = ["--workers", 1, "--ps", 1, "--no-evaluator"]
RING = ["--workers", 1, "--no-evaluator"]


@pytest.mark.parametrize(
    ("name", "layout", "succeeds", "expected"),
    [
        ("sync_replicas_hang", PS, True, r"'global_step': 3\d"),
        ("sync_replicas_no_ps", RING, False, "SyncReplicasOptimizer needs a ps"),
        ("no_model_dir", RING, False, "Give the Estimator a model_dir"),
        ("last_reduction", RING, True, r"w = 0\.57"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_shared_case_on_a_cluster(tmp_path, name, layout, succeeds, expected):
    command = [sys.executable, case(name), "estrata", tmp_path / "model"]
    done = estrata("launch", *layout, "--log-dir", tmp_path, "--", *command, check=False)
    assert (done.returncode == 0) == succeeds, done.stderr
    assert re.search(expected, plain(done.stdout + done.stderr))


def test_the_shared_case_of_code_after_a_stock_call_leaves_out_the_ps(tmp_path):
    command = [sys.executable, case("code_after_call"), "stock", tmp_path / "model"]
    estrata("launch", *PS, "--log-dir", tmp_path, "--", *command)
    assert "chief exported" in (tmp_path / "chief.log").read_text()
    assert "ps exported" not in (tmp_path / "ps-0.log").read_text()
