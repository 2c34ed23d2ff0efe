"""What `push` refuses, what it warns of, and what it must let through."""

import os

import pytest
import tensorflow as tf

from estrata.errors import ServingError
from serving import push
from serving.interface import signature_breaks
from tests.serving.test_any_model import estrata, saved
from tests.serving.test_routes import table
from tests.serving.test_serving import adder
from tests.support import write_job

v1 = tf.compat.v1


def exported(folder, outputs):
    """A graph with the text input `c`, saved as an Estimator saves one."""
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder(tf.string, [None])
        signature = v1.saved_model.predict_signature_def({"c": given}, outputs(given))
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return folder


def looking_up(folder, is_initialised=True):
    (folder / "vocab.txt").write_text("a\nb\n")

    def outputs(given):
        lines = tf.lookup.TextFileInitializer(
            str(folder / "vocab.txt"), tf.string, -2, tf.int64, -1
        )
        ids = v1.lookup.StaticHashTable(lines, -1).lookup(given)
        if not is_initialised:
            v1.get_default_graph().clear_collection(v1.GraphKeys.TABLE_INITIALIZERS)
        return {"id": ids}

    return exported(folder / "model", outputs)


def canned(folder, kind, labels, **options):
    columns = [tf.feature_column.numeric_column("x")]
    estimator = kind(columns, str(folder), **options)
    estimator.train(lambda: tf.data.Dataset.from_tensors(({"x": [1.0]}, labels)))
    spec = tf.feature_column.make_parse_example_spec(columns)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    return os.fsdecode(estimator.export_saved_model(str(folder / "export"), receiver))


def test_a_table_that_is_never_initialised_is_refused(tmp_path):
    with pytest.raises(ServingError, match=r"Table not initialized\. Export it again"):
        estrata("push", "--export", looking_up(tmp_path, False), "--to", tmp_path / "base")
    assert not (tmp_path / "base").exists()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (lambda c: c + v1.placeholder(tf.string, [None]), "You must feed a value"),
        (lambda c: c, "both fed and fetched. Pass that input through tf.identity"),
    ],
)
def test_a_signature_that_can_answer_no_request_is_refused(tmp_path, in_process, output, cause):
    model = exported(tmp_path / "m", lambda c: {"y": output(c)})
    with pytest.raises(ServingError, match=cause):
        push.push_export(str(model), str(tmp_path / "base"))


def test_a_missing_asset_is_named(tmp_path, in_process):
    model = looking_up(tmp_path)
    assert push.push_export(str(model), str(tmp_path / "whole"), warn=pytest.fail).is_new
    (model / "assets/vocab.txt").unlink()
    with pytest.raises(ServingError, match=r"assets/vocab\.txt is missing\. Copy"):
        push.push_export(str(model), str(tmp_path / "base"))


def test_an_asset_that_only_a_request_reads_is_named(tmp_path, in_process):
    (tmp_path / "suffix.txt").write_text("!")
    module = tf.Module()
    module.asset = tf.saved_model.Asset(str(tmp_path / "suffix.txt"))
    call = tf.function(lambda c: {"y": c + tf.io.read_file(module.asset)})
    signature = call.get_concrete_function(tf.TensorSpec([None], tf.string))
    tf.saved_model.save(module, str(tmp_path / "m"), signature)
    (tmp_path / "m/assets/suffix.txt").unlink()
    with pytest.raises(ServingError, match=r"assets/suffix\.txt is missing"):
        push.push_export(str(tmp_path / "m"), str(tmp_path / "base"))


@pytest.mark.parametrize(
    ("read", "is_tried"),
    [
        (tf.strings.to_number, True),
        (lambda c: tf.io.decode_png(c[0])[None], False),
        (lambda c: tf.io.read_file(c[0] + "/absent")[None], False),
    ],
)
def test_a_model_that_refuses_made_up_input_is_pushed(tmp_path, in_process, read, is_tried):
    model, said = exported(tmp_path / "m", lambda c: {"y": read(c)}), []
    assert push.push_export(str(model), str(tmp_path / "base"), warn=said.append).is_new
    assert ["could not be tried" in each for each in said] == ([] if is_tried else [True])


def test_a_signature_that_can_never_regress_gets_a_warning(tmp_path, in_process, capsys):
    model = canned(tmp_path, tf.estimator.LinearRegressor, [[1.0, 2.0]], label_dimension=2)
    estrata("push", "--export", model, "--to", tmp_path / "base")
    assert "'regression' can never answer :regress" in capsys.readouterr().err


def test_an_output_with_no_rows_gets_a_warning(tmp_path, in_process, capsys):
    model = exported(tmp_path / "m", lambda c: {"y": c + "!", "k": tf.constant([1.0, 2.0])})
    estrata("push", "--export", model, "--to", tmp_path / "base")
    assert "'k' of 'serving_default' is not one value per row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("live", "new", "reason"),
    [
        (["amount", "size"], ["size", "amount"], r"labels \['size', 'amount'\] in place of"),
        ("answer", {"yes": "a"}, r"classes \['a', 'no'\] in place of \['no', 'yes'\]"),
    ],
)
def test_a_job_whose_outputs_mean_something_else_is_refused(
    tmp_path, in_process, live, new, reason
):
    runs = []
    for name, label in (("live", live), ("new", new)):
        data = {"features": ["x"]}
        if isinstance(label, dict):
            label, data = live, data | {"label_map": label}
        brief = {"model": {"members": 1, "hidden_units": 2}, "train": {"max_steps": 1}}
        job = write_job(tmp_path / name, table(100, 0), label, data=data, **brief)
        runs.append(job.parent / "run")
        estrata("run", job, "--job-dir", runs[-1])
    base = "--to", tmp_path / "base"
    estrata("push", "--job-dir", runs[0], *base, "--force")
    for way in (["--job-dir", runs[1], "--force"], ["--export", runs[1]]):
        with pytest.raises(ServingError, match=reason):
            estrata("push", *way, *base)
    estrata("push", "--job-dir", runs[1], *base, "--force", "--allow-signature-change")
    assert sorted(os.listdir(tmp_path / "base")) == ["1", "2"]


def test_a_canned_classifiers_classes_must_keep_their_order(tmp_path):
    live, again, turned = (
        canned(
            tmp_path / str(i), tf.estimator.LinearClassifier, [seen], label_vocabulary=list(names)
        )
        for i, (seen, names) in enumerate([("a", "ab"), ("b", "ab"), ("a", "ba")])
    )
    assert not list(signature_breaks(live, again))
    breaks = list(signature_breaks(live, turned))
    assert "serving_default lists in 'classes' ['b', 'a'] in place of ['a', 'b']" in breaks


@pytest.mark.parametrize(
    ("live", "new", "is_refused"),
    [
        ([0.1, 0.9], [0.9, 0.1], True),  # The levels of quantiles.
        (["cat", "dog"], ["cat", "fox"], True),
        ([0.1, 0.9], [0.2, 0.7], False),  # Such numbers may have been learnt.
        (["v1"], ["v2"], False),
    ],
)
def test_what_an_output_lists_must_keep_its_order(tmp_path, live, new, is_refused):
    def model(name, values):
        answer = lambda x: {"y": x + 1, "names": tf.tile([values], [tf.shape(x)[0], 1])}  # noqa: E731
        return str(saved(tmp_path / name, answer, x=([None], tf.float32)))

    assert bool(list(signature_breaks(model("live", live), model("new", new)))) == is_refused


def test_classes_that_are_ranked_for_each_row_may_come_in_any_order(tmp_path):
    def model(name, bias):
        answer = lambda x: {"top": tf.gather(["a", "b"], tf.argsort(x[:, None] + bias))}  # noqa: E731
        return str(saved(tmp_path / name, answer, x=([None], tf.float32)))

    assert not list(signature_breaks(model("live", [0.0, 1.0]), model("new", [1.0, 0.0])))


def test_a_rollback_that_cannot_be_made_says_why_and_what_to_do(tmp_path):
    base = str(tmp_path / "base")
    with pytest.raises(ServingError, match=r"holds no version of a model\. Name the folder"):
        push.roll_back(base)
    push.push(adder(tmp_path, 1), base)
    with pytest.raises(ServingError, match=r"live version 1 is the oldest model in .* Push the"):
        push.roll_back(base)
    push.push(adder(tmp_path, 2), base)
    push.roll_back(base)
    with pytest.raises(ServingError, match=r"3, a copy of version 1, is the oldest .* --version"):
        push.roll_back(base)
    with pytest.raises(ServingError, match=r"no version 7\. Choose one of \[1, 2, 3\]"):
        push.roll_back(base, 7)
