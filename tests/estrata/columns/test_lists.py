"""Lists and text: which columns are such, and the ids that their cells give."""

import collections
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from estrata.columns import ids
from estrata.columns.arrow import as_input
from estrata.columns.category import FIRST_VALUE, MISSING, UNSEEN
from estrata.columns.kinds import Number, Text, infer_column
from estrata.columns.limits import MAX_CELL_BYTES, MAX_ROW_IDS
from estrata.columns.statistics import Statistics
from estrata.data.files import reader
from estrata.errors import DataError
from estrata.evaluation import drift, profile
from tests.support import write_job
from tests.trainer.model.test_tables import counted
from trainer.data import stored
from trainer.data.preparation import counting
from trainer.data.preparation.inference import infer_schema
from trainer.data.schema import Schema
from trainer.job import load_job
from trainer.model.examples import parse_examples

GENRES = ["Action", "Comédie", "Sci Fi", 'The "B" film', "Children's", "Drama", "恐怖", "🎬"]
WORDS = "the soup was not very good but we liked a slow waiter and his dog".split()  # noqa: SIM905


def some(values, rows=200, least=0, most=4, seed=0):
    random = np.random.default_rng(seed)
    sizes = random.integers(least, most + 1, rows)
    return [[values[i] for i in random.permutation(len(values))[:size]] for size in sizes]


def fitted(kind, cells):
    sample, statistics = pa.array(cells), Statistics(label_mean=(), label_scale=())
    column = infer_column("x", sample, kind, missing=["no answer"])
    column.fit(pa.chunked_array([column.read(sample, (), str)]), statistics, 1)
    return column, statistics


def stored_ids(column, statistics, cells):
    return column.encode(column.read(pa.array(cells), (), str), statistics).to_pylist()


def served_ids(column, statistics, raw):
    return column.encode_in_graph(tf.constant(raw, tf.string), statistics).ragged().to_list()


def items_of(column, statistics, rows):
    names = ["<unseen>", "<missing>", *statistics.vocabularies[column.name]]
    return [sorted(names[each] for each in row) for row in rows]


PEOPLE = [f"{last}, {first}" for last, first in some([w.title() for w in WORDS], 60, 2, 2)]
STREETS = [f"{'Flat 2, ' * (n % 3 == 0)}{n} Mill Lane, Town {n % 7}, UK" for n in range(150)]
INFERRED = {
    "strings": (some(GENRES), "list"),
    "pairs of strings": (some(GENRES, least=2, most=2), "list"),
    "ids": (some(range(50)), "list"),
    "ids as floats": (some(np.arange(50.0)), "list"),
    "json": ([json.dumps(x) for x in some(GENRES)], "list"),
    "json ids, mostly single": ([*map(str, range(99)), "[1, 2]"], "list"),
    "bars": (["|".join(sorted(x)) for x in some(GENRES)], "list"),
    "commas": ([", ".join(x) for x in some(GENRES)], "list"),
    "ids between semicolons": ([";".join(map(str, x)) for x in some(range(50))], "list"),
    "sentences": ([" ".join(x) for x in some(WORDS, least=3, most=9)], "text"),
    "clauses": ([f"{' '.join(x[:4])}, {' '.join(x[4:])}" for x in some(WORDS, 200, 3, 14)], "text"),
    "Chinese": (["".join(x) for x in some("这个汤不是很好但我们喜欢服务员", 200, 8, 12)], "text"),
    "vectors": (some(range(50), least=3, most=3), "array"),
    "json vectors": ([json.dumps(x) for x in some(range(50), least=3, most=3)], "array"),
    "thousands": ([f"{7**n % 10 ** (4 + n % 7):,}" for n in range(200)], "number"),
    "names": (PEOPLE * 3, "category"),
    "addresses": (STREETS * 2, "category"),
    "routes": (["|".join(x) for x in some(GENRES, least=2, most=2)], "category"),
    "paths": (["|".join(f"{d}{n % 4}" for d in "abcd"[: n % 5]) for n in range(99)], "category"),
    "answers": (["I do not agree with this at all", "I agree, but only in part"] * 50, "category"),
    "codes": ([f"A-{n}" for n in range(200)], "category"),
}


@pytest.mark.parametrize("name", INFERRED)
def test_the_kind_is_inferred(name):
    cells, kind = INFERRED[name]
    assert infer_column("x", pa.array(cells), is_feature=True).kind == kind


def test_a_label_or_a_slice_stays_whole(tmp_path):
    cells = INFERRED["bars"][0]
    frame = pd.DataFrame({"a": cells, "b": cells, "y": cells})
    job = load_job(str(write_job(tmp_path, frame, "y", eval={"slices": ["b"]})))
    schema = infer_schema(job, job.data.train)
    assert [column.kind for column in schema.columns] == ["list", "category", "category"]


def as_example(row):
    example = tf.train.Example()
    for name, value in row.items():
        values = value if isinstance(value, list) else [value]
        feature = example.features.feature[name]
        if values and isinstance(values[0], str):
            feature.bytes_list.value.extend(each.encode() for each in values)
        elif values:
            feature.int64_list.value.extend(values)
    return example


def write_records(frame, path):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in frame.to_dict("records"):
            writer.write(as_example(row).SerializeToString())


WRITERS = {
    "rows.parquet": lambda frame, path: frame.to_parquet(path),
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "python.csv": lambda frame, path: frame.to_csv(path, index=False),
    "numpy.csv": lambda frame, path: frame.map(np.array).to_csv(path, index=False),
    "rows.tfrecord": write_records,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_items(tmp_path, name):
    written = {"tags": some(GENRES), "seen": some(range(10**15, 10**15 + 9), most=12)}
    WRITERS[name](pd.DataFrame(written | {"y": range(200)}), tmp_path / name)
    job = load_job(str(write_job(tmp_path, label="y", data={"train": name})))
    schema = infer_schema(job, job.data.train)
    assert Schema.model_validate_json(schema.model_dump_json()) == schema
    batches = reader.TypedFile.with_labels(schema, str(tmp_path / name)).read()
    rows = pa.Table.from_batches([batch.cells for batch in batches])
    statistics = stored.fit_statistics(schema, rows)
    bags = stored.encode(schema, statistics, rows).bags()
    for column, bag in zip(schema.features, bags, strict=True):
        found = items_of(column, statistics, np.split(bag.ids, np.cumsum(bag.lengths))[:-1])
        assert found == [sorted(map(str, x)) or ["<missing>"] for x in written[column.name]]


def test_every_form_of_a_list_gives_the_same_ids():
    column, statistics = fitted("list", some(GENRES))
    wanted = stored_ids(column, statistics, [["Drama", "new", "Comédie", "Drama"], [], None])
    assert items_of(column, statistics, wanted) == [
        ["<unseen>", "Comédie", "Drama", "Drama"],
        ["<missing>"],
        ["<missing>"],
    ]
    for raw in (
        ["COMÉDIE | Drama|new|Drama|", "", "no answer"],
        ['["new", "Drama", "Drama", null, "Comédie"]', "[]", "[ ]"],
        [["Drama", "", "Comédie", "Drama", "new"], [""] * 5, [""] * 5],
    ):
        assert served_ids(column, statistics, raw) == wanted
    assert served_ids(column, statistics, [[]]) == [[MISSING]]
    assert served_ids(column, statistics, []) == []
    with pytest.raises(tf.errors.InvalidArgumentError, match="x takes the characters themselves"):
        served_ids(column, statistics, [json.dumps(["Comédie"])])


def test_a_list_in_an_example_holds_text_or_whole_numbers():
    column, statistics = fitted("list", some(range(9)))
    schema = Schema(task="regression", features=(column,), labels=(Number(name="y"),))
    rows = [{"x": [3, 1]}, {"x": ["1", "3"]}, {"x": "3|1"}, {"x": []}, {}]
    raw = parse_examples(schema, tf.constant([as_example(x).SerializeToString() for x in rows]))
    found = items_of(column, statistics, served_ids(column, statistics, raw["x"]))
    assert found == [["1", "3"]] * 3 + [["<missing>"]] * 2
    fractions = tf.train.Example()
    fractions.features.feature["x"].float_list.value.append(1.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x takes text or whole numbers"):
        parse_examples(schema, tf.constant([fractions.SerializeToString()]))


def test_text_is_its_words_and_their_pairs():
    cells = ["Don't BUY it, ЁЖ!", "很好", "N/A", "...", "buy buy"]
    column, statistics = fitted("text", cells * 2)
    assert items_of(column, statistics, stored_ids(column, statistics, cells)) == [
        ["!", "buy", "buy it", "dont", "dont buy", "it", "it ёж", "ёж", "ёж !"],
        ["好", "很", "很 好"],
        ["<missing>"],
        ["<missing>"],
        ["buy", "buy buy"],
    ]
    assert served_ids(column, statistics, [b"new\xff\xfe"]) == [[UNSEEN]]


def test_every_character_is_read_alike_in_files_and_requests():
    codes = [*range(0xD800), *range(0xE000, 0x20000), 0x10FFFF]
    cells = ["".join(map(chr, codes[start : start + 50])) for start in range(0, len(codes), 50)]
    text = Text(name="x")
    served = text.items(tf.constant(cells)).values.numpy()
    assert text.items(pa.array(cells)).values.to_pylist() == [item.decode() for item in served]


AWKWARD = [*"ab \t\n\0\2|,[]\"'\\.0?İıßΣςé\u0301\u00a0\u200b好🎬", "\\u00e9", "N/A", "None"]
PIECES = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=8).map("".join)
LISTS = st.lists(PIECES, max_size=4)
CELLS = PIECES | LISTS.map(json.dumps) | LISTS.map(repr) | LISTS.map("|".join)


@pytest.mark.parametrize("kind", ["list", "text"])
@settings(max_examples=15)
@given(st.lists(CELLS, min_size=8, max_size=20), st.lists(CELLS | st.none(), min_size=8))
def test_any_text_is_served_as_it_is_stored(kind, learnt_from, others):
    column, statistics = fitted(kind, learnt_from * 2)
    cells = [*learnt_from, *map(str.swapcase, learnt_from), *others]
    read = column.read(pa.array(cells), (), str)
    wanted = column.encode(read, statistics).to_pylist()
    assert served_ids(column, statistics, as_input("x", read, column.served_as, ())) == wanted
    plain = [place for place, cell in enumerate(cells) if cell and "\\" not in cell]
    as_written = served_ids(column, statistics, [cells[place] for place in plain])
    assert as_written == [wanted[place] for place in plain]


def test_a_long_list_is_thinned_whatever_its_order():
    column, statistics = fitted("list", [["a", "b"], ["a", "b"], ["a"]])
    long = ["a"] * 30_000 + ["b"] * 10_000
    cells = ["|".join(long), "b", "|".join(reversed(long))]
    first, short, last = found = stored_ids(column, statistics, cells)
    assert (first, short) == (last, [FIRST_VALUE + 1])
    shares = {FIRST_VALUE: 0.75 * MAX_ROW_IDS, FIRST_VALUE + 1: 0.25 * MAX_ROW_IDS}
    assert collections.Counter(first) == shares
    assert served_ids(column, statistics, cells) == found
    too_long = ["a" * (MAX_CELL_BYTES + 1)]
    with pytest.raises(DataError, match="over the limit"):
        stored_ids(column, statistics, too_long)
    with pytest.raises(tf.errors.InvalidArgumentError, match="over the limit"):
        served_ids(column, statistics, too_long)


@pytest.mark.parametrize(("kind", "separator"), [("list", "|"), ("text", " ")])
def test_drift_sees_other_items_and_nothing_in_like_rows(kind, separator):
    def cells(words, seed):
        return pa.array([separator.join(x) for x in some(words, 1000, most=6, seed=seed)])

    column = infer_column("x", cells(WORDS, 0), kind)
    schema = Schema(task="regression", features=(column,), labels=(Number(name="y"),))

    def rows(words, seed):
        return pa.table({"x": column.read(cells(words, seed), (), str), "y": np.arange(1000.0)})

    training = rows(WORDS, 0)
    outlines = profile.build_profile(
        schema.features, schema.labels, stored.fit_statistics(schema, training), training
    )
    outlines = {"x": profile.ColumnProfile(**outlines["x"])}

    def changes(words):
        weights = np.ones(1000)
        found = drift.detect(
            drift.observe(schema.columns, outlines, rows(words, 1), weights), weights
        )
        return [change.what for change in drift.one_per_column(found)]

    assert changes(WORDS) == []
    assert changes(WORDS[:7]) == ["distribution"]
    assert changes([*WORDS, *"uvwxyz"]) == ["unseen"]


def test_every_item_of_a_large_vocabulary_has_an_id(tmp_path, monkeypatch):
    monkeypatch.setattr("estrata.columns.category.MAX_VOCABULARY", 100)
    cells = [[f"t{(row + step) % 1500}" for step in range(row % 3)] for row in range(4500)]
    cells += [["common"]] * 50
    column = infer_column("x", pa.array(cells), is_feature=True)
    rows = pa.table({"x": column.read(pa.array(cells), (), str), "y": np.arange(4550.0)})
    schema = Schema(task="regression", features=(column,), labels=(Number(name="y"),))
    assert counting.id_candidates(schema, rows) == ("x",)
    schema, statistics = counted(schema, rows, tmp_path)
    names = ["<unseen>", "<missing>", *ids.read_vocabulary(statistics.large["x"]).to_pylist()]
    assert (schema.id_columns, column.id_count(statistics)) == ((), len(names))
    assert set(names[FIRST_VALUE:]) == {item for cell in cells for item in cell}
    asked = ["t1499|COMMON|t701|new", "", "N/A|t2"]
    found = stored_ids(column, statistics, asked)
    assert served_ids(column, statistics, asked) == found
    assert [{names[each] for each in row} for row in found] == [
        {"t1499", "common", "t701", "<unseen>"},
        {"<missing>"},
        {"t2"},
    ]
