"""BERT and tf_ner, as their authors published them, alone and with two trainers."""

import json
import os
import random
import shutil
import sys

import numpy as np
import pytest

from tests.support import estrata, run, shared

pytestmark = pytest.mark.slow

ANIMALS, THINGS = ["cat", "dog", "fox", "owl"], ["box", "cup", "pen", "map"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", *ANIMALS, *THINGS]
CONFIG = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 16,
    "type_vocab_size": 2,
    "initializer_range": 0.2,  # At BERT's own 0.02, so narrow a network learns only by luck.
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}
# Runs a program as it is, with a seed.
SEEDED = """
import functools, os, random, runpy, sys
import tensorflow as tf

random.seed(1)  # Keras's initializers draw their seeds from it.
config = tf.estimator.RunConfig
config.__init__ = functools.partialmethod(config.__init__, tf_random_seed=1)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Saves each trainer's own weights when its training ends.
WATCHING = """
import numpy as np
import tensorflow as tf
import estrata

class SaveWeights(tf.train.SessionRunHook):
    def end(self, session):
        np.savez(f"weights-{estrata.current_role()}", *session.run(self.weights))

    def begin(self):
        self.weights = tf.trainable_variables()

estimator, train = tf.contrib.tpu.TPUEstimator, tf.contrib.tpu.TPUEstimator.train
estimator.train = lambda self, **named: train(self, hooks=[SaveWeights()], **named)
"""


def start(trainers, *program, folder):
    if trainers == 1:
        return run(sys.executable, "-m", "estrata", "--tf1", *program, cwd=folder)
    launch = ["launch", "--tf1", "--workers", trainers - 1, "--log-dir", folder / "logs"]
    return estrata(*launch, "--", sys.executable, *program, cwd=folder)


def results_in(folder):
    lines = (folder / "eval_results.txt").read_text().splitlines()
    return {name: float(value) for name, value in (line.split(" = ") for line in lines)}


@pytest.fixture
def bert(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return shutil.copytree(shared("programs/bert"), tmp_path / "bert")


def test_berts_two_trainers_keep_equal_weights_and_reach_the_loss_of_one(tmp_path, bert):
    documents = [f"the {word} is the {word}\n" * 6 for word in (ANIMALS + THINGS) * 4]
    (tmp_path / "text.txt").write_text("\n".join(documents))
    (tmp_path / "watching.py").write_text(WATCHING + SEEDED)
    sizes = ["--max_seq_length=16", "--max_predictions_per_seq=2"]
    files = ["--input_file=text.txt", "--output_file=rows", "--vocab_file=vocab.txt"]
    start(1, bert / "create_pretraining_data.py", *files, *sizes, folder=tmp_path)
    program = ["watching.py", bert / "run_pretraining.py", "--input_file=rows"]
    program += ["--bert_config_file=config.json"]
    program += [*sizes, "--do_train", "--do_eval", "--learning_rate=0.01", "--num_train_steps=300"]
    program += ["--num_warmup_steps=10", "--eval_batch_size=32", "--max_eval_steps=20"]
    start(1, *program, "--output_dir=one", "--train_batch_size=32", folder=tmp_path)
    start(2, *program, "--output_dir=two", "--train_batch_size=16", folder=tmp_path)

    chiefs, workers = (np.load(file) for file in sorted(tmp_path.glob("weights-*.npz")))
    assert len(chiefs) > 20
    for name in chiefs:
        np.testing.assert_array_equal(chiefs[name], workers[name])
    one, two = results_in(tmp_path / "one"), results_in(tmp_path / "two")
    assert one["global_step"] == two["global_step"] == 300
    # Each trainer shuffles its own rows, so the batches are not those of one process.
    assert two["masked_lm_loss"] == pytest.approx(one["masked_lm_loss"], abs=0.3)
    assert two["masked_lm_loss"] < 1.6  # The words' frequencies alone give 1.9.


@pytest.mark.parametrize("trainers", [1, 2])
def test_berts_classifier_learns_and_predicts(tmp_path, bert, trainers):
    words = random.Random(0).choices(ANIMALS + THINGS, k=200)
    labelled = "".join(f"a\t{int(word in ANIMALS)}\t\tthe {word}\n" for word in words)
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / name).write_text(labelled)
    (tmp_path / "test.tsv").write_text("index\tsentence\n0\tthe owl\n1\tthe cup\n")
    program = [bert / "run_classifier.py", "--task_name=cola", "--data_dir=.", "--output_dir=out"]
    program += ["--vocab_file=vocab.txt", "--bert_config_file=config.json", "--max_seq_length=8"]
    program += ["--do_train", "--do_eval", "--do_predict", "--learning_rate=0.005"]
    start(trainers, *program, "--num_train_epochs=16", folder=tmp_path)
    results = results_in(tmp_path / "out")
    assert (results["global_step"], results["eval_accuracy"]) == (100, 1)
    assert np.loadtxt(tmp_path / "out/test_results.tsv").argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize("trainers", [1, 2])
@pytest.mark.parametrize("model", ["lstm_crf", "chars_conv_lstm_crf"])
def test_tf_ner_learns_its_example(tmp_path, model, trainers):
    copy = shutil.copytree(shared("programs/tf_ner"), tmp_path / "tf_ner")
    folder = copy / "models" / model
    os.symlink(copy / "tf_metrics", folder / "tf_metrics")
    (folder / "seeded.py").write_text(SEEDED)  # After so few steps, some initial weights do badly.
    start(trainers, "seeded.py", "main.py", folder=folder)
    lines = (folder / "results/score/testa.preds.txt").read_text().splitlines()
    tags = np.array([line.split()[1:] for line in lines if line])
    assert len(tags) == 38
    assert (tags[:, 0] == tags[:, 1]).mean() > 0.6
