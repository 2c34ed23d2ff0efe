"""One file has one decimal mark, and a cell that contradicts it gets a message."""

import pyarrow as pa
import pytest

from estrata.columns import cells
from estrata.columns.parsing import CellFormat, parse_text_columns
from estrata.data.files.discovery import open_copyable
from estrata.data.files.formats import Split
from estrata.data.options import ReadOptions
from estrata.errors import DataError, ServingError
from estrata.prediction.input_files import SchemaFiles
from tests.estrata.data.test_formats import rows_of, saved
from trainer.data.preparation.inference import infer_schema
from trainer.job import validate

POINTS = "price,litres,y\n" + "".join(f"1.{410 + i},{10 + i}.25,{i}.5\n" for i in range(30))
COMMAS = "price,litres,y\n" + "".join(f'"1,{410 + i}","{10 + i},25","{i},5"\n' for i in range(30))


def predicted_rows(folder, content, training=POINTS, data=(), **options):
    """Read alone, and among other small files."""
    path = str(saved(folder / "train.csv", training))
    schema = infer_schema(validate({"data": {"train": path, "label": "y", **dict(data)}}), [path])
    paths = [str(saved(folder / name, content)) for name in ("new.csv", "also.csv")]
    files = SchemaFiles(schema, options)
    together = [row for rows, _ in files.read(paths) for row in rows.to_pylist()]
    alone = [row for rows, _ in files.read(paths[:1]) for row in rows.to_pylist()]
    assert together == alone * 2
    return [list(row.values()) for row in alone]


@pytest.mark.parametrize("training", [POINTS, COMMAS], ids=["points", "commas"])
@pytest.mark.parametrize("row", ['"1,759","41,25"', "1.759,41.25"])
def test_one_columns_proof_holds_for_the_whole_file(tmp_path, training, row):
    assert predicted_rows(tmp_path, f"price,litres\n{row}\n", training) == [[1.759, 41.25]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('price,litres\n1.5,2.5\n1.5,"41,25"\n', "line 3: '41,25' .* needs a decimal comma"),
        ('price,litres\n1.5,"2,5"\n2,"41,25"\n', "line 2: '1.5' .* needs a decimal point"),
        ('price,litres\n"1,759",41\n', "line 2: '1,759' .* in doubt. .* --decimal"),
        ('price,litres\n1.759,"41,25"\n', "line 2: '1.759' .* in doubt"),
        ("price;litres;y\n1.759;41;17,5\n", "line 2: '1.759' .* in doubt"),
    ],
)
@pytest.mark.parametrize("data", [{}, {"decimal": "."}])
def test_a_cell_that_contradicts_the_mark_or_leaves_it_open_is_refused(
    tmp_path, content, message, data
):
    with pytest.raises(DataError, match=f"new.csv, {message}"):
        predicted_rows(tmp_path, content, data=data)


def test_thousands_are_read_where_the_file_the_option_or_training_shows_them(tmp_path):
    content = 'price,litres\n"1,759",41\n'
    assert predicted_rows(tmp_path, content.replace("41", "41.5")) == [[1759, 41.5]]
    assert predicted_rows(tmp_path, content, decimal=".") == [[1759, 41]]
    assert predicted_rows(tmp_path, content, decimal=",") == [[1.759, 41]]
    assert predicted_rows(tmp_path, content, POINTS + '"2,000.5",1,1\n') == [[1759, 41]]


def test_training_files_each_have_their_own_mark_unless_the_job_names_one(tmp_path):
    saved(tmp_path / "a.csv", POINTS)
    saved(tmp_path / "b.csv", COMMAS)
    assert rows_of(tmp_path) == rows_of(tmp_path / "a.csv") * 2
    with pytest.raises(DataError, match=r"b.csv, line 2: '10,25' .* leave data\.decimal"):
        rows_of(tmp_path, decimal=".")


@pytest.mark.parametrize("data", [{}, {"decimal": "."}])
def test_a_training_file_that_proves_nothing_is_not_made_a_thousand_times_larger(tmp_path, data):
    saved(tmp_path / "a.csv", POINTS)
    saved(tmp_path / "b.csv", 'price,litres,y\n"1,410",3,4\n')
    with pytest.raises(DataError, match=r"b.csv, line 2: '1,410' .* one decimal mark"):
        rows_of(tmp_path, **data)


def test_a_minus_may_follow_its_number(tmp_path):
    assert predicted_rows(tmp_path, "price;litres\n1.234,5-;(2,5)\n") == [[-1234.5, -2.5]]


def test_a_frame_has_one_mark_too():
    formats = dict.fromkeys("ab", CellFormat(False, ".", cells.MISSING_VALUE))
    found = parse_text_columns(pa.table({"a": ["1,759"], "b": ["41,25"]}), formats)
    assert found.to_pylist() == [{"a": 1.759, "b": 41.25}]
    with pytest.raises(ServingError, match="Row 2: '41,25' in column 'b' needs a decimal comma"):
        parse_text_columns(pa.table({"a": ["1.5", "2.5"], "b": ["1", "41,25"]}), formats)


def test_a_samples_strata_are_made_from_the_numbers_that_are_meant(tmp_path):
    def found(content):
        file = open_copyable(str(saved(tmp_path / "rows.csv", content)), ReadOptions())
        columns = next(file.locate(Split(), ["price", "y"])).columns
        return [values.cast(pa.float64()) for values in columns.values()]

    assert found(COMMAS) == found(POINTS)
