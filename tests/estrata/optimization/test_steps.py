"""Steps that skip idle hooks give what Estimator's own loop gives."""

import collections
import glob
import logging
import os
import re
import time

import numpy as np
import pytest
import tensorflow as tf

import estrata
from estrata.lifecycle.cluster import Cluster
from estrata.lifecycle.roles import methods
from estrata.lifecycle.training import loop
from estrata.optimization import fetching, predicting, threads
from estrata.optimization.stepping import FastSteps

v1 = tf.compat.v1
Pair = collections.namedtuple("Pair", "left right")


def numbers(count=1000):
    return tf.data.Dataset.range(count).map(lambda x: tf.cast(x, tf.float32)).batch(1)


def estimator_in(folder, hooks=lambda loss: [], stride=1, loss_of=tf.identity, **config):
    def model_fn(features, mode):
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"twice": 2 * features})
        total, step = v1.get_variable("total", initializer=0.0), v1.train.get_global_step()
        loss = loss_of(features[0])
        # Hooks read the step while it is updated. This makes them all get the earlier value.
        reads = [step._as_graph_element(), *v1.get_collection("global_step_read_op_cache")]
        with tf.control_dependencies(reads):
            train_op = tf.group(total.assign_add(loss), step.assign_add(stride))
        return tf.estimator.EstimatorSpec(mode, None, loss, train_op, training_hooks=hooks(loss))

    config = tf.estimator.RunConfig(str(folder), tf_random_seed=1, **config)
    return tf.estimator.Estimator(model_fn, config=config)


def train(estimator, input_fn=numbers, **arguments):
    methods.train(estimator, Cluster(), input_fn, **arguments)


def summaries(folder):
    v1.summary.FileWriterCache.clear()
    paths = glob.glob(f"{folder}/events.*")
    return [
        (event.step, value.tag, value.simple_value if value.tag == "loss" else None)
        for path in paths
        for event in v1.train.summary_iterator(path)
        for value in event.summary.value
    ]


@pytest.fixture
def logged(caplog):
    """Gives, and forgets, the lines in which a loss was logged."""
    caplog.set_level(logging.INFO, "tensorflow")
    tf.get_logger().addHandler(caplog.handler)

    def take():
        lines = [each.getMessage() for each in dict.fromkeys(caplog.records)]
        caplog.clear()
        wanted = ("loss =", "seen =", "Loss for final", "Requesting early")
        return [re.sub(r" \(.* sec\)", "", line) for line in lines if line.startswith(wanted)]

    yield take
    tf.get_logger().removeHandler(caplog.handler)


class Saves(tf.estimator.CheckpointSaverListener):
    def __init__(self):
        self.steps = []

    def after_save(self, session, step):
        self.steps.append(int(step))


@pytest.mark.parametrize(("stride", "ending"), [(1, "input"), (3, "hook"), (1, "predicate")])
def test_stocks_hooks_fire_as_in_stock_and_are_left_alone_between(
    tmp_path, monkeypatch, logged, stride, ending
):
    calls, after_run = [], v1.train.StepCounterHook.after_run
    monkeypatch.setattr(
        v1.train.StepCounterHook, "after_run", lambda *given: calls.append(after_run(*given))
    )

    def record(name, run):
        folder, saves, asked = tmp_path / name, Saves(), iter(range(99))

        def hooks(loss):
            stoppers = {
                "input": [],
                "hook": [tf.estimator.StopAtStepHook(num_steps=200)],
                "predicate": [
                    tf.estimator.experimental.make_early_stopping_hook(
                        estimator, lambda: next(asked) == 6, None, 11
                    )
                ],
            }
            return [
                tf.estimator.LoggingTensorHook({"seen": loss}, every_n_iter=13),
                tf.estimator.CheckpointSaverHook(str(folder), save_steps=31, listeners=[saves]),
                tf.estimator.ProfilerHook(save_steps=29, output_dir=str(folder)),
                *stoppers[ending],
            ]

        estimator = estimator_in(
            folder, hooks, stride, save_summary_steps=17, log_step_count_steps=20
        )
        calls.clear()
        run(estimator, lambda: numbers(95))
        profiles = sorted(map(os.path.basename, glob.glob(f"{folder}/timeline*")))
        total = estimator.get_variable_value("total")
        return [logged(), summaries(folder), saves.steps, profiles, total], len(calls)

    stock, stock_calls = record("stock", tf.estimator.Estimator.train)
    ours, our_calls = record("ours", train)
    assert all(stock)
    assert ours == stock
    assert our_calls < stock_calls / 4


class Nosy(tf.estimator.SessionRunHook):
    """Asks for something different at each step, and stops after 60."""

    def __init__(self, loss, seen):
        self._loss, self._seen, self._kept = loss, seen, {}
        self._fed = v1.placeholder_with_default(1.0, [])
        self._scaled = loss * self._fed
        self._sparse = tf.SparseTensor([[0]], [loss], [2])
        self._counter = v1.get_variable("counter", initializer=0)
        self._count = self._counter.assign_add(1, read_value=False)

    def before_run(self, run_context):
        number, loss, Args = len(self._seen), self._loss, tf.estimator.SessionRunArgs
        assert len(run_context.original_args.fetches) == 2
        self._kept.clear()
        self._kept[number % 4] = loss
        return [
            None,
            Args(loss),
            Args({"a": [loss, (self._scaled.name, self._count)]}),
            Args(self._scaled, {self._fed: number}),
            Args([Pair(loss, self._sparse), collections.OrderedDict(x=loss)]),
            Args([], options=v1.RunOptions(output_partition_graphs=True)),
            Args(self._kept),
            Args(self._counter),
            Args({f"name{number}": loss}),
        ][number % 9]

    def after_run(self, run_context, run_values):
        step = run_context.session.run(v1.train.get_global_step())
        has_graphs = bool(run_values.run_metadata.partition_graphs)
        self._seen.append((step, repr(run_values.results), has_graphs))
        if len(self._seen) == 60:
            run_context.request_stop()


def test_a_hook_of_ones_own_sees_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "_MAX_PLANS", 8)

    def record(name, run):
        seen, calls = [], []

        class Subclass(tf.estimator.LoggingTensorHook):
            def after_run(self, run_context, run_values):
                calls.append(run_values.results)
                super().after_run(run_context, run_values)

        def hooks(loss):
            return [Nosy(loss, seen), Subclass({"x": loss}, every_n_iter=25)]

        run(estimator := estimator_in(tmp_path / name, hooks), numbers)
        return seen, calls, estimator.get_variable_value("global_step")

    stock = record("stock", tf.estimator.Estimator.train)
    assert (len(stock[0]), len(stock[1]), stock[2]) == (60, 60, 60)
    assert record("ours", train) == stock


def test_a_nan_stops_at_its_step_and_is_not_saved(tmp_path):
    estimator = estimator_in(tmp_path, loss_of=lambda x: tf.sqrt(38 - x), save_checkpoints_steps=10)
    with pytest.raises(tf.estimator.NanLossDuringTrainingError):
        train(estimator)
    assert estimator.get_variable_value("global_step") == 30  # The 40th step has the NaN.


def test_an_error_in_a_step_names_its_op(tmp_path):
    def checked(x):
        return tf.debugging.check_numerics(1 / (50 - x), "fifty", name="check")

    with pytest.raises(tf.errors.InvalidArgumentError, match="fifty") as raised:
        train(estimator_in(tmp_path, loss_of=checked))
    assert raised.value.op.name == "check"


def test_random_ops_inside_functions_draw_what_they_do_in_stock(tmp_path):
    def noisy(x):
        draw = tf.function(lambda: tf.random.uniform([], seed=3), experimental_attributes=opaque)
        return draw() + tf.cond(x >= 0, lambda: tf.random.uniform([]), lambda: 0.0)

    opaque, totals = {"_noinline": True}, []
    for name, run in {"stock": tf.estimator.Estimator.train, "ours": train}.items():
        run(estimator := estimator_in(tmp_path / name, loss_of=noisy), numbers, steps=250)
        totals.append(estimator.get_variable_value("total"))
    assert totals[0] == totals[1]


def test_one_line_tells_the_wait_for_input_unless_switched_off(tmp_path, monkeypatch, capsys):
    def slowly():
        for number in range(40):
            time.sleep(0.005)
            yield [float(number)]

    def lines(name):
        monkeypatch.setattr(loop, "_has_reported_speed", False)
        estrata.train_and_evaluate(
            estimator_in(tmp_path / name),
            tf.estimator.TrainSpec(lambda: tf.data.Dataset.from_generator(slowly, tf.float32, [1])),
            tf.estimator.EvalSpec(lambda: numbers(2)),
        )
        return [line for line in capsys.readouterr().err.splitlines() if "For speed" in line]

    (line,) = lines("on")
    assert re.search(r"skipped idle hooks\. \d+% of a step waits for input", line)
    monkeypatch.setenv("ESTRATA_OPTIMIZE", "0")
    assert not lines("off")


def test_predictions_are_stocks(tmp_path):
    estimator = estimator_in(tmp_path)
    expected = list(estimator.predict(lambda: numbers(80)))
    assert list(predicting.with_rewrites(estimator).predict(lambda: numbers(80))) == expected


def inline_steps(inline_secs, pool_secs, config=None, build=lambda: tf.constant(0), steps=3000):
    """Whether each step is inline, if it takes these times."""
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        build()
        choice, chosen = threads.ThreadChoice(session), []
        for _ in range(steps):
            chosen.append(choice.inline)
            choice.record(inline_secs if choice.inline else pool_secs)
    return np.array(chosen)


@pytest.mark.parametrize("inline_secs", [0.0002, 0.004, 0.006, 0.05])
def test_the_faster_threads_are_chosen_at_little_cost(inline_secs):
    taken = np.where(inline_steps(inline_secs, 0.005), inline_secs, 0.005)[20:].mean()
    best = min(inline_secs, 0.005)
    assert taken < best + 0.02 * abs(inline_secs - 0.005)


def test_the_pool_is_kept_if_the_user_chose_it_or_an_op_needs_it():
    def in_a_function():
        tf.data.Dataset.range(1).map(lambda x: tf.numpy_function(abs, [x], tf.int64))

    assert not inline_steps(1, 2, v1.ConfigProto(inter_op_parallelism_threads=2)).any()
    assert not inline_steps(1, 2, v1.ConfigProto(operation_timeout_in_ms=9000)).any()
    assert not inline_steps(1, 2, build=in_a_function).any()
    assert not inline_steps(1, 2, build=lambda: tf.raw_ops.Unstage(dtypes=[tf.int32])).any()


def test_both_kinds_of_thread_round_denormals_alike():
    with tf.Graph().as_default():
        tiny = v1.get_variable("small", initializer=1e-30) * 1e-10
        with v1.train.MonitoredSession(hooks=[fast := FastSteps()]) as session:
            seen = {(fast.threads.inline, float(session.run(tiny))) for _ in range(40)}
    assert seen == {(False, 0.0), (True, 0.0)}
    assert np.float32(1e-30) * np.float32(1e-10) > 0
