"""`python -m estrata` and `estrata launch` on scripts that know nothing of estrata."""

import os
import sys
import zipfile

import pytest

from estrata.lifecycle.swap import NOTICE
from estrata.process.program import split_command
from tests.support import ROOT, estrata, logged, run

PROBE = """
import atexit, pickle, sys
class Mine: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Mine)) is Mine))
print(sys.argv, sys.path, __name__, globals().get("__file__"), __package__, sorted(globals()))
print(__spec__ and __spec__.name, sys.flags, "tensorflow" in sys.modules)
sys.exit(7)
"""
STOCK = """
import atexit, sys, time
clock = time.time
assert "tensorflow" not in sys.modules
import tensorflow as tf

def model_fn(features, mode):
    weight = tf.compat.v1.get_variable("weight", initializer=0.0)
    loss = tf.reduce_mean(tf.square(weight * features - 2))
    step = tf.compat.v1.train.get_global_step()
    train_op = tf.compat.v1.train.GradientDescentOptimizer(0.25).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, weight * features, loss, train_op)

rows = lambda: tf.data.Dataset.from_tensors([1.0])
estimator = tf.estimator.Estimator(model_fn, sys.argv[1])
role = estimator.config.task_type
atexit.register(print, role, "exits")
try:
    tf.estimator.train_and_evaluate(
        estimator,
        train_spec=tf.estimator.TrainSpec(lambda: rows().repeat(), 30),
        eval_spec=tf.estimator.EvalSpec(rows),
    )
finally:
    print(role, "goes on")
time.time = lambda: 1_000_000  # So that every role exports in the same second.
receiver = lambda: tf.estimator.export.TensorServingInputReceiver(*[tf.constant([1.0])] * 2)
print("exported", estimator.export_saved_model("exports", receiver).decode())
time.time = clock
if role == "chief":
    try:
        tf.estimator.train_and_evaluate(estimator, None, None)
    except ValueError as error:
        print(error)
    print("predicted", round(float(next(estimator.predict(rows))), 3))
"""


@pytest.mark.parametrize(
    ("command", "before", "program"),
    [
        ("python a.py -u", "python", "a.py -u"),
        (
            "/v/python3.11 -u -W ignore -Xdev -m a.b -c",
            "/v/python3.11 -u -W ignore -Xdev",
            "-m a.b -c",
        ),
        ("env A=1 python -uBma.b x", "env A=1 python -uB", "-ma.b x"),
        ("python -uW c -c code", "python -uW c", "-c code"),
        ("python --check-hash-based-pycs never -- a", "python --check-hash-based-pycs never", "a"),
        ("python --version", "python --version", ""),
        ("sh train.sh", "sh train.sh", ""),
    ],
)
def test_the_program_begins_after_the_interpreters_flags(command, before, program):
    assert split_command(command.split()) == (before.split(), program.split())


@pytest.mark.parametrize(
    ("flags", "program"),
    [
        ([], ["code/probe.py"]),
        (["-P"], ["./code/probe.py"]),
        ([], ["link.py"]),
        (["-O"], ["-m", "code.probe"]),
        ([], ["-mcode"]),
        ([], ["code"]),
        ([], ["code.zip"]),
        ([], ["-c", PROBE]),
    ],
    ids=["script", "safe_path", "link", "module", "package", "folder", "zip", "text"],
)
def test_a_program_sees_what_it_sees_under_plain_python(tmp_path, flags, program):
    (tmp_path / "code").mkdir()
    for name, text in {"__init__": "", "__main__": PROBE, "probe": PROBE}.items():
        (tmp_path / f"code/{name}.py").write_text(text)
    (tmp_path / "link.py").symlink_to("code/probe.py")
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "check": False}
    plain, swapped = (
        run(sys.executable, *flags, *words, *program, "--help", "a b", **options)
        for words in ([], ["-m", "estrata"])
    )
    assert plain.returncode == 7
    assert (swapped.returncode, swapped.stdout, swapped.stderr) == (7, plain.stdout, plain.stderr)


@pytest.mark.parametrize("words", [[], ["-m"], ["run", "job.yaml"]])
def test_no_program_is_a_usage_error(words):
    done = run(sys.executable, "-m", "estrata", *words, check=False)
    assert (done.returncode, "use the `estrata` command" in done.stderr) == (2, True)


def test_launch_says_when_it_cannot_swap_and_can_be_told_not_to(tmp_path):
    launch = ["launch", "--no-evaluator", "--log-dir", tmp_path]
    assert "is not `python ...`" in estrata(*launch, "--", "true").stdout
    probe = [
        sys.executable,
        "-c",
        "import sys; print('swaps', 'estrata.lifecycle.swap' in sys.modules)",
    ]
    assert "swaps True" in estrata(*launch, "--", *probe).stdout
    assert "swaps False" in estrata(*launch, "--no-swap", "--", *probe).stdout


@pytest.mark.slow
@pytest.mark.fresh_python
def test_every_spelling_of_the_call_is_swapped_and_a_late_cluster_is_understood():
    script = """
import json, os
from tensorflow_estimator.python.estimator.training import train_and_evaluate as first
from tensorflow.estimator import train_and_evaluate as second
from tensorflow.compat.v1.estimator import train_and_evaluate as third
import tensorflow as tf, tensorflow_estimator, estrata

estrata.train_and_evaluate = lambda *arguments: arguments
homes = tf, tf.compat.v1, tf.compat.v2, tensorflow_estimator
for call in first, second, third, *(home.estimator.train_and_evaluate for home in homes):
    assert call(1, 2, eval_spec=3) == (1, 2, 3)
os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": ["a:1"]}, "task": {"type": "worker"}})
assert tf.estimator.RunConfig().is_chief
"""
    assert run(sys.executable, "-m", "estrata", "-c", script).stderr.count(NOTICE) == 1


@pytest.mark.slow
def test_a_stock_script_ends_and_its_ps_serves_the_chief_but_runs_no_later_code(tmp_path):
    (tmp_path / "stock.py").write_text(STOCK)
    options = ["--ps", 1, "--log-dir", "logs"]
    done = estrata(
        "launch", *options, "--", sys.executable, "-u", "stock.py", "model", cwd=tmp_path
    )
    assert NOTICE in done.stdout
    assert "cannot join a second call" in done.stdout
    assert "predicted 2.0\nchief exits\n" in done.stdout
    assert "exported exports/1000002" in done.stdout
    assert "exported exports/1000000" in logged(tmp_path / "logs/evaluator.log")
    ps = logged(tmp_path / "logs/ps-0.log")
    assert (NOTICE in ps, "ps goes on" in ps, "ps exits" in ps) == (True, False, False)
