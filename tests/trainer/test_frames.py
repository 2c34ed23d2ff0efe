"""Whether `fit` takes a frame for the one that its folder holds."""

import pandas as pd
import pytest

from trainer import frames
from trainer.runs.ownership import owning

ROWS = pd.DataFrame(
    {
        "id": [2**60, 2**60 + 1, 5],
        "x": [0.5, None, 2.0],
        "word": ["a", None, "b"],
        "kind": pd.Categorical(["u", "v", "u"]),
        "flag": [True, False, True],
        "time": pd.to_datetime([1_700_000_000 * 10**9 + n for n in range(3)]),
        "nothing": None,
    }
)


def staged(folder, rows):
    with owning(str(folder), "run") as written:
        return frames._stage(rows, written, "train")


def test_the_same_rows_in_any_order_keep_their_files_whatever_named_them(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # As a release with another digest would have.
        patch.setattr(frames, "_digest", lambda paths: "0" * 16)
        first = staged(tmp_path, ROWS)
    assert staged(tmp_path, ROWS.iloc[::-1, ::-1]) == first


@pytest.mark.parametrize("column", ["id", "x", "word", "kind", "flag", "time"])
def test_two_rows_that_swap_one_cell_are_other_rows(tmp_path, column):
    swapped = ROWS.assign(**{column: ROWS[column].take([1, 0, 2]).array})
    assert staged(tmp_path, swapped) != staged(tmp_path, ROWS)
