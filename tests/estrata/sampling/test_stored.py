import glob
import os
import shutil

import pandas as pd
import pytest

from estrata.errors import ModelError
from estrata.sampling.draw import draw_sample
from estrata.sampling.stored import StoredSample
from estrata.sampling.survey import SampleOptions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    pd.DataFrame({"city": ["a"] * 900 + ["b"] * 100, "x": 1}).to_csv(root / "d.csv", index=False)
    draw_sample([f"{root}/d.csv"], f"{root}/s", SampleOptions(100, by=["city"]))
    return f"{root}/s"


@pytest.mark.parametrize("pattern", ["", "/", "/*.csv", "/*", "/**/*.csv"])
def test_a_folder_or_its_files_give_the_weights(folder, pattern):
    sample = StoredSample.find(glob.glob(folder + pattern, recursive=True))
    rows = pd.concat(pd.read_csv(f.path).assign(w=f.weight, s=f.stratum) for f in sample.files)
    totals = rows.groupby(["city", "s"]).w.sum().round().to_dict()
    assert totals == {("a", 0): 900, ("b", 1): 100} and sample.group is None


def test_what_cannot_be_weighted_is_refused(folder, tmp_path):
    files, data = StoredSample(folder).filenames, f"{os.path.dirname(folder)}/d.csv"
    assert StoredSample.find([data]) is StoredSample.find([str(tmp_path)]) is None
    with pytest.raises(ModelError, match=r"stratum-00-00\.csv is missing"):
        StoredSample.find(files[1:])
    with pytest.raises(ModelError, match=r"d\.csv is no part of it"):
        StoredSample.find([*files, data])
    shutil.copy(files[0], tmp_path)
    with pytest.raises(ModelError, match=r"no sample\.json"):
        StoredSample.find([str(tmp_path)])
