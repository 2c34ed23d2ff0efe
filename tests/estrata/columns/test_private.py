"""No export holds an e-mail address or a card number in clear."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata.columns import ids, personal_data
from estrata.columns.kinds import Number, infer_column
from estrata.columns.statistics import FIRST_VALUE, UNSEEN
from tests.estrata.columns.test_lists import fitted, served_ids, stored_ids
from tests.support import prepare, write_job
from tests.trainer.model.test_losses import finished
from tests.trainer.model.test_tables import counted
from trainer.data import stored
from trainer.data.advice import values_in_export
from trainer.data.schema import Schema
from trainer.model.encoding import from_raw
from trainer.prediction.drift_monitor import DriftMonitor

ADDRESSES = ["ann@corp.example", "O'Neil.Zoë+tax@mail.corp-x.example", "7@163.com"]
CARDS = ["4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "3782 822463 10005"]
CARDS += ["4111\xa01111  1111 - 1111", "6759 6498 2643 8453 017", "4222 2222 2222 2"]


def card(start):
    """With Luhn's check digit."""
    digits = [int(digit) * (2 - place % 2) for place, digit in enumerate(str(start)[::-1])]
    return start * 10 + -sum(sum(divmod(each, 10)) for each in digits) % 10


def test_in_text_each_is_one_word_in_training_and_in_the_graph():
    cells = [f"write to <{each}>, please" for each in ADDRESSES]
    cells += [f"paid by {each}." for each in CARDS] + ["请写给ann@corp.example谢谢"]
    cells += ["in 2019 2020 2021, 3@4.50 on 2024-01-05"]
    column, statistics = fitted("text", cells * 2)
    words = {word for word in statistics.vocabularies["x"] if " " not in word}
    expected = "write to emailaddress please paid by cardnumber 请 写 给 谢"
    assert words == {*expected.split(), *"in 2019 2020 2021 3 4 50 on 2024 01 05".split()}  # noqa: SIM905
    cells += ["write to bob@new.example please", "paid by 5500 0000 0000 0004"]
    found = stored_ids(column, statistics, cells)
    assert found == served_ids(column, statistics, cells)
    assert found[-2:] == [found[0], found[len(ADDRESSES)]]


def test_ids_between_spaces_are_not_lost_as_card_numbers():
    cells = [f"{1000 + n} {2000 + n} {3000 + n} {4000 + n}" for n in range(30)]
    column, statistics = fitted("text", cells * 2)
    assert len(set(map(tuple, stored_ids(column, statistics, cells)))) == 30
    assert infer_column("x", pa.array(cells), is_feature=True).kind == "category"


@pytest.mark.parametrize("count", [3, 1200])
@pytest.mark.parametrize("kind", ["category", "list"])
def test_a_category_has_hashes_and_still_tells_its_values_apart(tmp_path, kind, count):
    values = ["none", "Ann <ann@corp.example>", "4111 1111 1111 1111"]
    values += [f"user{n}@corp.example" for n in range(count)]
    column = infer_column("x", pa.array(values), kind)
    schema = Schema(task="regression", features=(column,), labels=(Number(name="y"),))
    rows = pa.table({"x": values * 2, "y": np.arange(2.0 * len(values))})
    schema, statistics = counted(schema, rows, tmp_path)
    kept = [*statistics.vocabularies["x"], *(path.read_text() for path in tmp_path.glob("*.txt"))]
    assert bool(statistics.large) == (count > 1000) and "none" in kept
    assert not re.search("corp|4111 ?1111", str(kept))

    asked = [*values, "USER1@Corp.Example", "4111-1111-1111-1111", "new@corp.example"]
    encoded = stored.encode(schema, statistics, pa.table({"x": asked, "y": [0.0] * len(asked)}))
    served = from_raw(schema, statistics, {"x": tf.constant(asked)})
    found = encoded.values if kind == "list" else encoded.records["codes"][:, -1]
    assert list(found) == list(served.bags[0].ids if kind == "list" else served.codes[-1])
    assert sorted(found[:-3]) == list(range(FIRST_VALUE, FIRST_VALUE + len(values)))
    assert list(found[-3:]) == [found[4], found[2], UNSEEN]


def test_two_values_with_one_hash_move_no_id():
    hashes = ids.hash_private(pa.array(["a@b.example", "x", "A@b.example", "c@b.example"]))
    found = ids.without_repeats(hashes).to_pylist()
    assert len(set(found)) == 4 and found[:2] + found[3:] == hashes.take([0, 1, 3]).to_pylist()


def test_amounts_times_and_hexadecimal_ids_are_left_alone():
    random = np.random.default_rng(0)
    for low, high in ((1e12, 9e12), (1.6e12, 1.7e12), (1.6e15, 1.7e15)):
        assert not personal_data.are_cards(random.uniform(low, high, 500).round()).any()
    tokens = pa.array(["ab1234567890123456cdef0123456789", "12345678-1234-5678-9012-345678901234"])
    assert not personal_data.is_private(tokens).true_count


def payments(rows, seed):
    random = np.random.default_rng(seed)
    user, few = random.integers(0, 1200, rows), random.integers(0, 6, rows)
    frame = pd.DataFrame(
        {
            "email": [f"ann{n}@corp.example" for n in user],
            "agent": np.array(["web", "shop", "app", "phone", "post", "bob@corp.example"])[few],
            "note": [
                f"call ann{n % 9}@corp.example on card 4000 1234 5678 {9000 + n % 7} about day {i}"
                for i, n in enumerate(user)
            ],
            "amex": [card(37001234567890 + n) for n in random.permutation(6)[few]],
            "card_id": [float(card(400012345678000 + n)) for n in user],
        }
    )
    frame["y"] = np.sin(user * 12.9) + 2 * (few == 5) + random.normal(0, 0.1, rows)
    return frame


def private_values_in(export, frame):
    """As text, or as a double among a graph's constants, where knots are divided by 16."""
    files = [path for path in Path(export).rglob("*") if path.is_file()]
    content = b"".join(path.read_bytes() for path in files)
    cards = np.unique(frame[["amex", "card_id"]].to_numpy(float))
    doubles = [np.frombuffer(content, "<f8", len(content) // 8 - 1, start) for start in range(8)]
    as_doubles = np.intersect1d(np.concatenate(doubles), [cards, cards / 16])
    return [*re.findall(rb"corp|ann\d|5678 900|370012345678|400012345678", content), *as_doubles]


SETTINGS = {"data": {"split": "random", "kinds": {"card_id": "number"}}}


def test_an_export_holds_none_and_predicts_by_them(tmp_path):
    frame = payments(9000, 0)
    job = write_job(tmp_path, frame, "y", train={"max_steps": 300}, **SETTINGS)
    run, _ = finished(job, tmp_path / "run")
    schema, statistics = run.manifest.table, run.manifest.statistics
    assert private_values_in(run.export_dir, frame) == []
    assert set(statistics.large) == {"email", "card_id"}
    assert run.result["metrics"]["r2"]["value"] > 0.8
    assert list(values_in_export(schema, statistics)) == [
        "The export holds values of 'email', 'agent', 'note', 'amex', 'card_id'.",
        "Addresses and card numbers in 'email', 'agent', 'amex', 'card_id' are kept as hashes.",
    ]
    rows = run.sample.select([column.name for column in schema.features])
    others = pa.array(["eve@corp.example"] * len(rows))
    for agents, drifted in ((rows["agent"], []), (others, ["agent"])):
        watch = DriftMonitor(run.export_dir, schema, 10_000)
        watch.add(*rows.set_column(1, "agent", agents).combine_chunks().to_batches())
        assert [change.column for change in watch.changes()] == drifted


@pytest.mark.slow
def test_a_warm_start_hides_what_the_earlier_export_had_in_clear(tmp_path, monkeypatch):
    frame = payments(9000, 0)
    with monkeypatch.context() as as_released:
        as_released.setattr(ids, "hash_private", lambda values, everything: values)
        as_released.setattr(
            personal_data, "are_cards", lambda numbers: np.zeros(len(numbers), bool)
        )
        as_released.setattr("estrata.columns.text.Text.infer_settings", lambda self, sample: self)
        job = write_job(tmp_path, frame, "y", train={"max_steps": 300}, **SETTINGS)
        earlier, _ = finished(job, tmp_path / "earlier")
    assert private_values_in(earlier.export_dir, frame)
    grown = pd.concat([frame, payments(500, 1)])
    still = {"train": {"max_steps": 1, "learning_rate": 1e-9}}
    model = {"warm_start": earlier.path}
    job = write_job(tmp_path / "later", grown, "y", model=model, **still, **SETTINGS)
    assert prepare(job).start.learnt_rows > 0.99 * earlier.manifest.gradient_rows
    run, _ = finished(job, tmp_path / "later/run")
    assert private_values_in(run.export_dir, grown) == []
    raw = {name: tf.constant(frame[name][:200].tolist(), tf.string) for name in frame.columns[:3]}
    raw |= {name: tf.constant(frame[name][:200].to_numpy(float)) for name in ("amex", "card_id")}
    before, now = (from_raw(r.manifest.table, r.manifest.statistics, raw) for r in (earlier, run))
    is_known = before.codes.numpy() != UNSEEN
    assert is_known.mean() > 0.9 and (before.codes == now.codes).numpy()[is_known].all()
    words, later_words = (set(each.bags[0].ids.numpy()) - {UNSEEN} for each in (before, now))
    assert len(words) > 30 and words <= later_words
