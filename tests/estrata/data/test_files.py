"""Files as people save them: each gives the clean file's rows, or a message with the cause."""

import csv
import gzip
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estrata.columns.arrow import as_input, from_frame
from estrata.columns.kinds import KINDS
from estrata.columns.limits import MAX_CELL_BYTES, MAX_CLASSES, MAX_COLUMNS, MAX_VOCABULARY
from estrata.data.files import formats, reader
from estrata.data.files.discovery import find_files
from estrata.data.options import ReadOptions
from estrata.errors import DataError
from tests.support import ADULT_COLUMNS, eval_rows, prepare, shared, write_job
from tests.trainer.data.test_prepare import shard_records
from trainer.data.preparation.inference import infer_schema
from trainer.job import validate

NAMES = ["price €/kg", "país", "zip", "member", "day", "note", "y"]
ROWS = [
    [
        None if i % 11 == 3 else 1000 * (i % 3) + i + 0.25,
        None if i % 13 == 5 else ["US", "NA", "DE"][i % 3],
        f"{i % 7:05d}",
        None if i % 17 == 2 else i % 2 == 0,
        None if i % 19 == 4 else pd.Timestamp("2024-01-03 08:30") + pd.Timedelta(days=i, minutes=i),
        ["plain", "a, b; c", "two\nlines", 'say "hi"'][i % 4],
        i * 1.5,
    ]
    for i in range(60)
]
FRAME = pd.DataFrame(ROWS, columns=NAMES)


def text(
    number=str,
    boolean=str,
    date="%Y-%m-%d %H:%M:%S",
    missing="",
    order=slice(None),
    pad="",
    **dialect,
):
    def cell(value):
        spell = {
            float: number,
            bool: boolean,
            pd.Timestamp: lambda time: time.strftime(date),
            str: str,
        }
        return pad + (missing if value is None else spell[type(value)](value)) + pad

    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | dialect).writerows(
        list(map(cell, row[order])) for row in [NAMES, *ROWS]
    )
    return output.getvalue()


def zipped(content):
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", content)
        archive.writestr("__MACOSX/._rows.csv", "junk")
    return output.getvalue()


def tfrecords(path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in ROWS:
            example = tf.train.Example()
            for name, value in zip(NAMES, row, strict=True):
                feature = example.features.feature[name]
                if isinstance(value, float):
                    feature.float_list.value.append(value)
                elif value is not None:
                    feature.bytes_list.value.append(str(value).encode())
            writer.write(example.SerializeToString())


def in_a_folder(path):
    path.mkdir()
    FRAME[:25].to_csv(path / "a.csv", index=False)
    FRAME[25:][NAMES[::-1]].to_parquet(path / "b.parquet")
    (path / "_SUCCESS").touch()
    (path / "README.md").write_text("Not a table.")


def with_comma(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


VARIANTS = {
    "semicolons.csv": text(delimiter=";"),
    "tabs.tsv": text(delimiter="\t"),
    "pipes.txt": text(delimiter="|"),
    "decimal-comma.csv": text(lambda value: str(value).replace(".", ","), delimiter=";"),
    "decimal-comma-grouped.csv": text(with_comma, delimiter=";"),
    "decimal-comma-quoted.csv": text(with_comma),
    "thousands.csv": text("{:,.2f}".format),
    "currency.csv": text("${:,.2f}".format),
    "exponent.csv": text("{:E}".format),
    "bom.csv": "\ufeff" + text(),
    "crlf.csv": text(lineterminator="\r\n"),
    "all-quoted.csv": text(quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n" + text().replace(",15.0\n", ",15.0\n\n  \n,,,,,,\n") + "\n,,,,,,\n",
    "no-last-newline.csv": text().rstrip("\n"),
    "title.csv": "Prices, as exported\n\n" + text(),
    "title-from-a-spreadsheet.csv": "Prices;;;;;;\n;;;;;;\n" + text(delimiter=";"),
    "separator-hint.csv": "sep=;\n" + text(delimiter=";"),
    "padded.csv": text(pad=" "),
    "padded-outside-quotes.csv": text(delimiter="\1")
    .replace("\1", ", ")
    .replace("a, b; c", '"a, b; c"'),
    "trailing-separator.csv": text(lineterminator=",\n"),
    "joined-end-to-end.csv": text().replace(",15.0\n", ",15.0\n" + ",".join(NAMES) + "\n"),
    "numpy-header.csv": "# " + text(),
    "reordered.csv": text(order=slice(None, None, -1)),
    "decomposed-accent.csv": text().replace("país", "pai\u0301s"),
    **{
        f"missing-{i}.csv": text(missing=word)
        for i, word in enumerate(["?", "N/A", "null", "NaN", "#N/A"])
    },
    **{
        f"boolean-{words[1]}.csv": text(boolean=words.__getitem__)
        for words in [("no", "yes"), ("FALSE", "TRUE"), ("N", "Y")]
    },
    **{
        f"date-{i}.csv": text(date=spelling)
        for i, spelling in enumerate(
            [
                "%Y-%m-%dT%H:%M:%SZ",
                "%d/%m/%Y %H:%M",
                "%m/%d/%Y %I:%M %p",
                "%d.%m.%Y %H:%M",
                "%Y/%m/%d %H:%M:%S",
                "%d %b %Y %H:%M",
                "%Y-%m-%d %I:%M %p",
            ]
        )
    },
    "rows.csv.gz": gzip.compress(text().encode()),
    "rows.zip": zipped(text()),
    "rows.parquet": FRAME.to_parquet,
    "rows.jsonl": "".join(
        json.dumps({n: v for n, v in zip(NAMES, row, strict=True) if v is not None}, default=str)
        + "\n"
        for row in ROWS
    ),
    "rows.tfrecord": tfrecords,
    "folder": in_a_folder,
}


def prepared(folder, name, content, **data):
    if callable(content):
        content(folder / name)
    else:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    manifest = prepare(write_job(folder, label="y", data={"train": name} | data))
    return manifest, eval_rows(folder / "run"), shard_records(folder / "run").tobytes()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("clean"), "clean.csv", text(), features=NAMES[:-1])


def test_the_clean_file_is_read_as_written(clean):
    manifest, rows, _ = clean
    assert [column.kind for column in manifest.table.features] == [
        "number",
        "category",
        "category",
        "boolean",
        "timestamp",
        "category",
    ]
    found = rows[NAMES].astype(object).where(rows[NAMES].notna(), None).to_numpy().tolist()
    assert found == [ROWS[i] for i in rows["__row__"]]
    assert set(manifest.statistics.vocabularies["país"]) == {"US", "NA", "DE"}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_rows(clean, tmp_path, name):
    manifest, rows, shards = prepared(tmp_path, name, VARIANTS[name], features=NAMES[:-1])
    pd.testing.assert_frame_equal(rows, clean[1])
    assert (manifest.rows, manifest.statistics, shards) == (
        clean[0].rows,
        clean[0].statistics,
        clean[2],
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_once_it_is_named(clean, tmp_path, encoding):
    with pytest.raises(DataError, match=r"data\.encoding"):
        prepared(tmp_path, "rows.csv", text().encode(encoding))
    assert prepared(tmp_path, "rows.csv", text().encode(encoding), encoding=encoding)[2] == clean[2]


def test_na_is_missing_among_words_and_numbers(tmp_path):
    content = "sex,mass,y\n" + "".join(
        f"{['male', 'female', 'NA'][i % 3]},{i if i % 5 else 'NA'},{i}\n" for i in range(60)
    )
    manifest, rows, _ = prepared(tmp_path, "rows.csv", content)
    assert set(manifest.statistics.vocabularies["sex"]) == {"male", "female"}
    assert list(rows["mass"].isna()) == list(rows["y"] % 5 == 0)


def test_long_ids_and_epoch_seconds_keep_every_digit(tmp_path):
    content = "id,card,epoch,y\n" + "".join(
        f"{10**19 + i},{2**60 + i % 3},{1_700_000_001 + i},{i / 2}\n" for i in range(60)
    )
    manifest, rows, _ = prepared(tmp_path, "rows.csv", content, key="id")
    assert list(rows["id"]) == [str(10**19 + i) for i in rows["__row__"]]
    assert set(manifest.statistics.vocabularies["card"]) == {str(2**60 + i) for i in range(3)}
    assert sorted([*shard_records(tmp_path / "run")["numbers"][:, 0], *rows["epoch"]]) == list(
        range(1_700_000_001, 1_700_000_061)
    )


def numbers(count, last=""):
    return "x,note,y\n" + "".join(f'{i}.5,"a\nb",{i}\n' for i in range(count)) + last


FAULTS = {
    "stray-word.csv": (
        numbers(60_000, "oops,a,1\n"),
        r"line 120002: 'oops' in column 'x' is not a number",
    ),
    "stray-word-early.csv": (numbers(30, "oops,a,1\n"), r"line 62: 'oops' in column 'x'"),
    "short-row.csv": (numbers(30, "1,a\n2,a,3\n"), r"line 62: the row has 2 cells, not 3"),
    "long-row.csv": (numbers(30, "1,a,2,3\n"), r"line 62: the row has 4 cells, not 3"),
    "cut-in-a-row.csv": (numbers(30, "1"), r"line 62: .*cut short"),
    "cut-in-a-quote.csv": (
        "y,note\n" + "1.5,a\n2,b\n3,c\n" * 10 + '4,"never clo',
        r"line 32: a quote opens and never closes",
    ),
    "cut.csv.gz": (gzip.compress(numbers(3000).encode())[:-50], "truncated or damaged"),
    "cut.zip": (zipped(numbers(3000))[:-50], "truncated or damaged"),
    "cut.parquet": (FRAME.to_parquet()[:-50], "truncated or is not Parquet"),
    "cut.jsonl": ('{"x": 1, "y": 2}\n{"x": 1, "y', "line 2: expected one whole JSON object"),
    "ambiguous-date.csv": (
        "day,y\n" + "".join(f"0{1 + i % 9}/02/2024,{i}\n" for i in range(30)),
        r"data row 1: the date '01/02/2024' .* is ambiguous. Set data.date_format",
    ),
    "impossible-date.csv": (
        "day,y\n" + "".join(f"2024-02-{i:02d},{i}\n" for i in range(1, 31)),
        r"line 31: '2024-02-30' in column 'day' is not a timestamp",
    ),
    "ambiguous-comma.csv": (
        "x;y\n" + "".join(f"1,{100 + i};{i}\n" for i in range(30)),
        r"line 2: '1,100' .* decimal mark in doubt",
    ),
    "ambiguous-point.csv": (
        "x;y\n" + "".join(f"1.{100 + i};{i}\n" for i in range(30)),
        r"line 2: '1.100' .* decimal mark in doubt",
    ),
    "two-open-quotes.csv": (
        "x,note,y\n"
        + "".join(f"{i},{'a' if i % 20 != 5 else chr(34) + 'big'},{i}\n" for i in range(30)),
        "line 7: a quote opens and never closes",
    ),
    "two-spellings.csv": (
        "x,y\n" + "1,Yes\n2,no\n3,yes\n" * 9,
        "'Yes' and 'yes' look like one class",
    ),
    "bytes.parquet": (
        pd.DataFrame({"x": [b"\xff"] * 9, "y": range(9)}).to_parquet(),
        "column 'x' holds binary",
    ),
    "repeated-name.csv": ("x,x,y\n1,2,3\n", "columns 1 and 2 are both called 'x'"),
    "repeated-name.jsonl": (
        '{"x": 1, "x": 2, "y": 3}\n',
        "line 1: columns 1 and 2 are both called 'x'",
    ),
    "infinite-label.csv": (numbers(30, "1,a,inf\n"), "line 62: the label 'y' is inf"),
    "wide.csv": (
        ",".join(f"c{i}" for i in range(MAX_COLUMNS)) + ",y\n" + "1," * MAX_COLUMNS + "1\n",
        "the limit is 10,000",
    ),
    "huge-cell.csv": (
        numbers(30, f"1,{'a' * (MAX_CELL_BYTES + 1)},2\n"),
        "line 62: a cell in column 'note' is over the limit",
    ),
    "many-classes.csv": (
        "x,y\n" + "".join(f"1,c{i}\n" for i in range(MAX_CLASSES + 1)),
        "more than 2,000 classes",
    ),
    "book.xlsx": ("PK", "is a spreadsheet; save it as CSV"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_file_place_and_cause(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 200_000)
    content, message = FAULTS[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        prepared(tmp_path, name, content)


def test_the_options_that_the_messages_name_settle_the_doubt(tmp_path):
    content = "day;x;y\n" + "".join(
        f"0{1 + i % 9}/02/2024;{'1,250' if i % 2 else '-999,0'};{i / 2}\n".replace(".", ",")
        for i in range(40)
    )
    _, rows, _ = prepared(
        tmp_path, "rows.csv", content, date_format="%d/%m/%Y", decimal=",", missing="-999"
    )
    assert set(rows["day"].dt.month) == {2}
    assert set(rows["x"].fillna(0)) == {0, 1.25}


def read(path, content, kinds, **options):
    path.write_text(content)
    table = reader.TypedFile(
        reader.open_file(str(path), ReadOptions(**options)),
        [KINDS[k](name=n) for n, k in kinds.items()],
    )
    return pa.Table.from_batches(
        [batch for batch, _ in table.read(keep_blank_rows=True)]
    ).to_pydict()


def test_no_row_is_taken_for_a_title_or_a_blank_and_no_mark_is_borrowed_from_a_list(tmp_path):
    path, number = tmp_path / "rows.csv", {"a": "number"}
    assert read(path, "1,,\n2,3,4\n", number, columns=("a", "b", "c")) == {"a": [1, 2]}
    assert read(path, "A,B\n1,2\n", number, columns=("a", "b")) == {"a": [1]}
    assert read(path, ",a\n0,7\n1,8\n", number) == {"a": [7, 8]}
    assert read(path, "a\n1\n\n3\n", number) == {"a": [1, None, 3]}
    assert read(path, 'a,b\n1.100,"1,0"\n', number | {"b": "list"})["a"] == [1.1]
    assert read(path, 'a,b\n1.100,"1,0"\n', number)["a"] == [1.1]
    with pytest.raises(DataError, match="Did you mean 'aa'"):
        read(tmp_path / "rows.jsonl", '{"aa": 1}\n', {"aaa": "number"})


def test_kinds_are_inferred_across_small_files(tmp_path):
    (tmp_path / "0.csv").write_text("zip,y\n10001,1.5\n10002,2.5\n")
    (tmp_path / "1.csv").write_text("zip,y\n" + "02130,3.5\n" * 20)
    assert prepare(write_job(tmp_path, label="y", data={"train": "?.csv"})).statistics.vocabularies[
        "zip"
    ] == ("02130",)


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_a_partitioned_folder_gives_the_clean_files_rows(tmp_path, file_format):
    frame = FRAME.sort_values(["país", "zip"], ignore_index=True).assign(split="train")
    frame["país"] = frame["país"].replace({"US": "US/PR"})
    table = pa.Table.from_pandas(frame.rename(columns={"país": "land"}))
    layout = {"partitioning": ["split", "land", "zip"], "partitioning_flavor": "hive"}
    for folder in ("rows", "rows/_temporary/0"):  # The second is what a failed Spark task leaves.
        pyarrow.dataset.write_dataset(table, tmp_path / folder, format=file_format, **layout)
    pyarrow.parquet.write_table(table.drop_columns("split"), tmp_path / "clean.parquet")

    def all_rows(name):
        paths = find_files([str(tmp_path / name)])
        schema = infer_schema(validate({"data": {"train": name, "label": "y"}}), paths)
        tables = [
            reader.TypedFile(reader.open_file(p, ReadOptions()), schema.columns) for p in paths
        ]
        rows = pa.Table.from_batches(batch.cells for table in tables for batch in table.read())
        return rows.select(sorted(rows.schema.names)).sort_by("y")

    assert all_rows("rows") == all_rows("clean.parquet")


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_a_duration_is_in_seconds_whatever_its_stored_unit(tmp_path, unit):
    waits = pd.to_timedelta(np.arange(60), "D").as_unit(unit)
    frame = pd.DataFrame({"wait": waits, "y": np.arange(60) / 2})
    _, rows, _ = prepared(tmp_path, "rows.parquet", frame.to_parquet)
    assert list(rows["wait"]) == list(rows["y"] * 2 * 86_400)
    sent = as_input("wait", from_frame(frame)["wait"], np.dtype(float), ())
    assert list(sent) == list(waits.total_seconds())


def test_a_renamed_partition_is_changed_data(tmp_path):
    for year in (2023, 2024):
        (tmp_path / f"rows/year={year}").mkdir(parents=True)
        (tmp_path / f"rows/year={year}/0.csv").write_text(numbers(30))
    job_file = write_job(tmp_path, label="y", data={"train": "rows"})
    first = prepare(job_file)
    (tmp_path / "rows/year=2024").rename(tmp_path / "rows/year=2025")
    assert [m.statistics.quantities[-1].knots for m in (first, prepare(job_file))] == [
        (2023, 2024),
        (2023, 2025),
    ]


@pytest.mark.slow
def test_adult_works_as_it_is_and_its_test_labels_get_a_message(tmp_path):
    data = {"train": str(shared("data/adult-train.csv")), "columns": ADULT_COLUMNS}
    manifest = prepare(write_job(tmp_path, label="income", data=data, eval={"strata": "label"}))
    assert (manifest.rows.train + manifest.rows.eval, manifest.table.classes) == (
        32_561,
        ("<=50K", ">50K"),
    )
    assert "?" not in manifest.statistics.vocabularies["workclass"]
    with pytest.raises(
        DataError,
        match=r"""test.csv, line 1: .*label_map: {"<=50K.": "<=50K", ">50K.": ">50K"}""",
    ):
        prepare(
            write_job(
                tmp_path, label="income", data=data | {"eval": str(shared("data/adult-test.csv"))}
            )
        )


@pytest.mark.slow
def test_a_million_categories_give_a_bounded_vocabulary(tmp_path):
    ids = np.arange(2_000_000)
    frame = pd.DataFrame({"user": pd.Series(ids // 2).map("u{}".format), "y": ids % 100 / 7})
    manifest = prepare(write_job(tmp_path, frame, "y", eval={"strata": "label"}))
    assert len(manifest.statistics.vocabularies["user"]) == MAX_VOCABULARY


CELL = st.text(st.sampled_from(list("ab1 ,;\t\"'\n|é=")), max_size=8).map(
    lambda inner: f"<{inner}>"
)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(CELL, st.floats(allow_nan=False, allow_infinity=False), CELL),
        min_size=1,
        max_size=40,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(200, 1000),
)
def test_whatever_the_csv_module_writes_is_read_back_from_any_splits(
    tmp_path, rows, delimiter, ending, quoting, chunk_bytes
):
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(
            [("a", "b", "c"), *rows]
        )
    columns = [
        KINDS[kind](name=name)
        for name, kind in zip("abc", ("category", "number", "category"), strict=True)
    ]
    table = reader.TypedFile(reader.open_file(str(tmp_path / "rows.csv"), ReadOptions()), columns)
    batches = [batch for split in table.file.splits(chunk_bytes) for batch, _ in table.read(split)]
    assert [tuple(row.values()) for row in pa.Table.from_batches(batches).to_pylist()] == rows
