"""One cell means one thing: in training, `predict`, the export, the client and MLflow."""

import calendar

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from estrata.columns import cells, time_graph
from estrata.columns.category import MISSING, UNSEEN
from estrata.data.files import reader
from estrata.data.files.discovery import open_file
from estrata.errors import DataError
from estrata.prediction.saved_model import SavedModel
from serving.client import Client
from tests.servers import Server
from tests.support import estrata, eval_rows, prepare, write_job
from tests.trainer.model.test_model import train
from trainer.data.stored import encode
from trainer.prediction.predict import predict

ZONES = ["north end", "Straße", "café", "South"]
USERS = ["ab", "AB", "cd"]


def with_comma(value):
    return f"{value:,.1f}".translate(str.maketrans(",.", ".,")).removesuffix(",0")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Trained on a TSV with decimal commas, days first, and sentinels."""
    folder, random, rows = tmp_path_factory.mktemp("spelled"), np.random.default_rng(0), 600
    amount = random.integers(0, 6000, rows) / 2
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 360, rows), "D")
    hour, zone, user = (random.integers(0, high, rows) for high in (24, 4, 3))
    member = random.random(rows) < 0.5
    frame = pd.DataFrame(
        {
            "ref": np.arange(rows),
            "amount": np.where(np.arange(rows) % 10, list(map(with_comma, amount)), "-999"),
            "day": day.strftime("%d/%m/%Y"),
            "clock": [f"{each:02d}:30:00" for each in hour],
            "month": day.strftime("%Y-%m"),
            "zone": np.take(ZONES, zone),
            "user_id": np.take(USERS, user),
            "member": member,
            "y": list(map(with_comma, amount / 50 + day.month + hour + 9 * (zone + user + member))),
        }
    )
    frame.to_csv(folder / "train.tsv", sep="\t", index=False)
    data = {"train": "train.tsv", "key": "ref", "missing": ["-999", "01/01/1900"]}
    job = write_job(folder, label="y", data=data, train={"max_steps": 300})
    _, (path,) = train(job, folder / "run")
    return path.decode()


def predicted(export, path, frame, separator="\t"):
    frame.to_csv(path, sep=separator, index=False)
    predict(export, [str(path)], f"{path}.parquet", {})
    return pd.read_parquet(f"{path}.parquet")


def spelled_as(*ways):
    return st.sampled_from([(raw, meant) for meant, *spellings in ways for raw in spellings])


# Each is a cell as someone might write it, and the plain value that it stands for.
CELLS = {
    "amount": spelled_as(
        (1250.0, "1.250", "1250", "1.250,0", " 1.250 "),
        (2.5, "2,5"),
        (np.nan, "-999", "-999,0", "", "NA", "?"),
    ),
    "day": spelled_as(
        ("2024-02-01", "01/02/2024", "1/2/2024", "01/02/2024 00:00"),
        ("2024-11-25T15:00:00", "25/11/2024 3:00 PM"),
        ("", "01/01/1900", "1/1/1900", "", "N/A"),
    ),
    "clock": spelled_as(("1900-01-01T14:30:00", "14:30:00", "14:30", "2:30 PM"), ("", "")),
    "month": spelled_as(("2024-03-01", "2024-03"), ("2024-12-01", "2024-12"), ("", "-")),
    "zone": spelled_as(
        ("north end", "north end", "NORTH END", "North\u00a0End", " north  end\u00a0"),
        ("Straße", "STRASSE", "straße"),
        ("café", "CAFÉ", "cafe\u0301"),
        ("never seen", "west"),
        ("", "-999", "-999.0", "", "NULL"),
    ),
    "user_id": spelled_as(("ab", "ab", " ab"), ("AB", "AB"), ("never seen", "CD", "Ab")),
    "member": spelled_as(("true", "TRUE", "Yes", "1\u00a0"), ("false", "n"), ("", "-999", "")),
}


@pytest.fixture(scope="module")
def model(export):
    return SavedModel(export)


@pytest.fixture(scope="module")
def routes(export, model, tmp_path_factory):
    import mlflow

    from trainer import pyfunc

    folder = tmp_path_factory.mktemp("routes")
    logged = mlflow.pyfunc.load_model(pyfunc.save(export, str(folder), "run", "model"))

    def as_examples(frame):
        examples = []
        for row in frame.to_dict("records"):
            example = tf.train.Example()
            for name, cell in row.items():
                example.features.feature[name.lower()].bytes_list.value.append(cell.encode())
            examples.append(example.SerializeToString())
        return model.run("regress", {"inputs": np.array(examples, object)})["outputs"]

    def as_columns(frame):
        frame = frame.rename(columns=str.lower)
        numbers = cells.parse_numbers(cells.as_text(pa.array(frame["amount"]), []), ",")
        inputs = dict(frame) | {"amount": numbers.to_numpy(zero_copy_only=False)}
        return model.run("serving_default", inputs)["prediction"]

    with Server(f"--model_base_path={export.rpartition('/')[0]}") as server:
        rest, grpc = Client(server.rest), Client(server.grpc)
        yield {
            "predict": lambda frame: predicted(export, folder / "rows.tsv", frame)["prediction"],
            "client, a file": lambda _: grpc.predict(folder / "rows.tsv")["prediction"],
            "client, a frame": lambda frame: rest.predict(frame)["prediction"],
            "MLflow": lambda frame: logged.predict(frame.rename(columns=str.lower))["prediction"],
            "tf.Example": as_examples,
            "serving_default": as_columns,
        }


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(st.lists(st.fixed_dictionaries(CELLS), min_size=1, max_size=6), st.booleans())
def test_raw_cells_get_one_prediction_on_every_route(model, routes, rows, shouts):
    raw, meant = (pd.DataFrame(rows).map(lambda pair, i=i: pair[i]) for i in (0, 1))
    expected = model.run("serving_default", dict(meant))["prediction"]
    for route, ask in routes.items():
        found = ask(raw.rename(columns=str.upper) if shouts else raw)
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=route)


PLAIN = {"day": "2024-02-01", "clock": "", "month": "", "zone": "", "user_id": "", "member": ""}


def test_the_export_knows_sentinels_and_a_file_departs_from_training_only_by_proof(
    export, model, tmp_path
):
    def served(*amounts):
        inputs = {name: [value] * len(amounts) for name, value in PLAIN.items()}
        outputs = model.run("serving_default", inputs | {"amount": amounts})
        return pytest.approx(list(outputs["prediction"]))

    def from_file(*amounts, **others):
        frame = pd.DataFrame(PLAIN | {"amount": amounts} | others)
        return list(predicted(export, tmp_path / "rows.csv", frame, ",")["prediction"])

    assert from_file("-999") == served(-999.0) == served(np.nan).expected
    assert from_file("1.250", day="01/02/2024") == served(1250.0) != served(1.25).expected
    assert from_file("1.250", "2.5") == served(1.25, 2.5)
    assert from_file("1", "1", day=["02/01/2024", "02/13/2024"])[:1] == served(1.0)
    pd.DataFrame(PLAIN | {"amount": [1.125]}).to_json(
        tmp_path / "rows.jsonl", orient="records", lines=True
    )
    predict(export, [str(tmp_path / "rows.jsonl")], str(tmp_path / "out.csv"), {})
    assert list(pd.read_csv(tmp_path / "out.csv")["prediction"]) == served(1.125)


def test_a_key_keeps_its_padding_unless_every_cell_is_padded(export, tmp_path):
    frame = pd.DataFrame(PLAIN | {"amount": "1", "ref": [" pad ", "NA"]})
    assert list(predicted(export, tmp_path / "rows.tsv", frame)["ref"]) == [" pad ", "NA"]
    lines = [", ".join(row) for row in (frame.columns, frame.to_numpy()[1])]
    (tmp_path / "padded.csv").write_text("\n".join(lines))
    predict(export, [str(tmp_path / "padded.csv")], str(tmp_path / "out.parquet"), {})
    assert list(pd.read_parquet(tmp_path / "out.parquet")["ref"]) == ["NA"]


def test_dates_that_stay_in_doubt_past_the_first_rows_are_settled_or_refused(tmp_path):
    def days(*last):
        column = ["01/01/2024"] * 50_001 + list(last)
        frame = pd.DataFrame({"day": column, "y": np.arange(len(column)) / 2})
        manifest = prepare(write_job(tmp_path, frame, "y", frame[-9:], eval={"strata": "label"}))
        return manifest.table.features[0].written_as, eval_rows(tmp_path / "run")["day"]

    with pytest.raises(DataError, match=r"line 50003: the date '02/01/2024' .* is ambiguous"):
        days("02/01/2024")
    written_as, read = days("02/01/2024", "13/01/2024")
    assert (written_as, list(read.dt.day[-2:])) == ("%d/%m/%Y", [2, 13])
    assert days()[0] is None


def test_a_later_training_file_settles_an_earlier_one(tmp_path):
    for name, day in (("a", "02/01/2024"), ("b", "13/01/2024")):
        pd.DataFrame({"day": day, "y": np.arange(30) / 4}).to_csv(tmp_path / f"{name}.csv")
    prepare(write_job(tmp_path, label="y", data={"train": "?.csv"}))
    assert set(eval_rows(tmp_path / "run")["day"].dt.month) == {1}


def test_one_unit_after_varied_numbers_is_dropped_and_another_is_refused(tmp_path):
    frame = pd.DataFrame({"x": [f"{i / 4} kg" for i in range(40)], "y": np.arange(40) / 4})
    frame.loc[7, "x"] = "#DIV/0!"
    prepare(write_job(tmp_path, frame, "y", frame))
    rows = eval_rows(tmp_path / "run")
    assert list(rows["x"].fillna(7 / 4)) == list(rows["y"])
    with pytest.raises(DataError, match="'500 g' in column 'x' is not a number"):
        prepare(write_job(tmp_path, frame, "y", frame.assign(x="500 g")))


def test_a_late_point_between_semicolons_is_in_doubt(tmp_path):
    (tmp_path / "train.csv").write_text("x;y\n" + "7;3\n8;40\n9;500\n" * 20_000 + "1.250;3\n")
    with pytest.raises(DataError, match=r"line 60002: '1.250' .* decimal mark in doubt"):
        prepare(write_job(tmp_path, label="y"))


@pytest.mark.parametrize(
    ("values", "first"),
    [
        (["14:30:00", "09:05:10"], "1900-01-01 14:30"),
        (["2:30 PM", "11:00 AM"], "1900-01-01 14:30"),
        ([pd.Timestamp(text).time() for text in ("14:30", "09:00")], "1900-01-01 14:30"),
        (["2024-03", "2023-11"], "2024-03-01"),
        (["May 2024", "January 2023"], "2024-05-01"),
        (["2011-12", "2012-13"], None),
        (["21:30", "25:10"], None),
    ],
)
def test_clock_times_and_months_are_times_but_seasons_and_lap_times_are_not(
    tmp_path, values, first
):
    pd.DataFrame({"t": values * 20, "y": np.arange(40) / 2}).to_parquet(tmp_path / "rows.parquet")
    schema = prepare(write_job(tmp_path, label="y", data={"train": "rows.parquet"})).table
    table = reader.TypedFile(
        open_file(str(tmp_path / "rows.parquet"), schema.read_options), schema.columns
    )
    assert next(table.read()).cells["t"][0].as_py() == (pd.Timestamp(first) if first else values[0])


@pytest.mark.parametrize(
    "written_as",
    ["%d.%m.%y", "%m-%d-%Y", "%b %d, %Y", "%d %B %Y", "%Y%m%d", "%d/%m/%Y %I.%M %p", "%b %Y"],
)
def test_the_graph_reads_a_learnt_format_as_strptime_does(written_as):
    moments = pd.date_range("1969-01-31 00:30", "2068-12-01", 60)
    texts = list(moments.strftime(written_as))
    expected = [calendar.timegm(pd.to_datetime(t, format=written_as).timetuple()) for t in texts]
    found = time_graph.seconds(tf.constant([*texts, "2023-02-29", "soon"]), written_as)
    np.testing.assert_array_equal(found, [*expected, np.nan, np.nan])


def test_rare_spellings_join_the_usual_one_and_common_ones_stand_apart(tmp_path):
    units = ["MB"] * 200 + ["Mb"] * 200 + ["kB"] * 200 + ["KB"] * 3
    frame = pd.DataFrame({"Unit": units, "unit_id": units, "Y": np.arange(len(units)) / 2})
    manifest = prepare(write_job(tmp_path, frame, "y", frame, data={"kinds": {"unit": "category"}}))
    assert manifest.statistics.vocabularies == {
        "unit": ("kB", "MB", "Mb"),
        "unit_id": ("MB", "Mb", "kB", "KB"),
    }
    asked = ["Mb", "KB", "kb", None]
    codes = encode(
        manifest.table,
        manifest.statistics,
        pa.table({"unit": asked, "unit_id": asked, "y": [0.0] * 4}),
    ).records["codes"]
    assert codes.T.tolist() == [[4, 2, 2, MISSING], [3, 5, UNSEEN, MISSING]]


def test_two_columns_that_differ_only_in_case_are_not_guessed_between(tmp_path):
    frame = pd.DataFrame({"x": range(30), "Fare": range(30), "FARE": range(30)})
    with pytest.raises(DataError, match="has no column 'fare'"):
        prepare(write_job(tmp_path, frame, "fare"))


@pytest.mark.parametrize("scale", [1.7e308, 1e-290])
def test_features_at_the_ends_of_the_doubles_are_learnt_from(tmp_path, scale):
    x = np.random.default_rng(0).uniform(-1, 1, 1500)
    frame = pd.DataFrame({"x": x * scale, "also": x.round(1), "y": x + np.sin(9 * x)})
    job = write_job(tmp_path, frame, "y", train={"max_steps": 400}, eval={"sample_size": 100})
    assert not estrata(
        "init", tmp_path / "train.csv", "--label=y", "-o", tmp_path / "a.yaml"
    ).stderr
    assert train(job, tmp_path / "run")[0]["r2"] > 0.9
