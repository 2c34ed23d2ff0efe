import pickle

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estrata.data.pipelines import ReadTable
from estrata.data.runner import pipeline_options
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import allocate
from estrata.sampling.transform import ROW_ID, STRATUM, WEIGHT, StratifiedSample

SIZES = {"a": 6000, "b": 3000, "c": 990, None: 10}


def population():
    kinds = [name for name, size in SIZES.items() for _ in range(size)]
    spread = np.repeat([1, 10, 1, 1], list(SIZES.values()))
    return pa.table(
        {
            ROW_ID: np.arange(10_000),
            "kind": kinds,
            "value": np.resize([-1.0, 1.0], 10_000) * spread + 1e9,
        }
    )


def sample(tmp_path, source, transform, *options):
    path = tmp_path / "sample.pickle"
    with beam.Pipeline(options=pipeline_options(options)) as pipeline:
        batches = pipeline | (
            source if isinstance(source, beam.PTransform) else beam.Create(source)
        )
        _ = batches | transform | beam.Map(lambda batch: path.write_bytes(pickle.dumps(batch)))
    return pickle.loads(path.read_bytes()).to_pandas() if path.exists() else None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [299, 150, 49, 2]),
        ({"allocation": "equal"}, [164, 163, 163, 10]),
        ({"allocation": "neyman", "spread": "value"}, [81, 404, 13, 2]),
        ({"allocation": "neyman", "spread": {"a": 1, "b": 10, "c": 1, None: 1}}, [81, 404, 13, 2]),
        ({"floor": 100}, [260, 130, 100, 10]),
    ],
)
def test_each_allocation_gives_its_sizes_and_weights(tmp_path, settings, expected):
    drawn = sample(
        tmp_path, population().to_batches(700), StratifiedSample(500, "kind", **settings)
    )
    groups = drawn.groupby(STRATUM, dropna=False)[WEIGHT]
    assert list(groups.size()) == expected
    assert list(groups.sum()) == pytest.approx(list(SIZES.values()))


def test_a_small_or_empty_input_is_taken_whole(tmp_path):
    assert (
        sample(
            tmp_path,
            population()[:0].to_batches() or [pa.record_batch({ROW_ID: []})],
            StratifiedSample(5, "kind"),
        )
        is None
    )
    assert list(
        sample(tmp_path, population()[:3].to_batches(), StratifiedSample(5, "kind"))[WEIGHT]
    ) == [1, 1, 1]


def test_copies_of_one_row_are_drawn_independently(tmp_path):
    (tmp_path / "rows.csv").write_text("kind,value\n" + "a,1\n" * 1000 + "a,2\n" * 1000)
    drawn = sample(tmp_path, ReadTable(str(tmp_path / "rows.csv")), StratifiedSample(400, "kind"))
    assert 160 < (drawn["value"] == 1).sum() < 240


def test_text_ids_and_computed_strata_work_and_repeated_ids_are_refused(tmp_path):
    rows = pa.record_batch({"name": [f"n{i}" for i in range(100)], "value": range(100)})
    transform = StratifiedSample(10, lambda batch: batch["value"].to_numpy() % 2, row_id="name")
    assert list(sample(tmp_path, [rows], transform)[STRATUM]) == [0] * 5 + [1] * 5
    with pytest.raises(Exception, match="'name' repeats"):
        sample(tmp_path, [rows, rows], transform)


@settings(max_examples=30)
@given(
    st.integers(0, 2**32),
    st.integers(4, 600),
    st.sampled_from(["proportional", "equal", "neyman"]),
    st.integers(150, 10_000),
)
def test_any_batching_and_merge_order_gives_the_lowest_priorities(
    seed, size, allocation, batch_rows
):
    spread = {"a": 0.1, "b": 3, "c": 50, None: 1} if allocation == "neyman" else None
    draw = StratifiedSample(size, "kind", allocation, spread, seed=seed)
    parts = [
        kept
        for batch in population().to_batches(batch_rows)
        for _, kept in draw._candidates(batch, spread)
    ]
    chance = np.random.default_rng(seed)
    while len(parts) > 1:
        chance.shuffle(parts)
        parts.append(draw._merge([parts.pop(), parts.pop()]))
        assert parts[-1].rows.num_rows <= 2 * size + 70 * len(SIZES)
    drawn = draw._finish(parts[0]).to_pandas()
    everything = population().to_pandas().assign(priority=priorities(np.arange(10_000), seed))
    for kind, rows in drawn.groupby("kind"):
        lowest = everything[everything["kind"] == kind].nsmallest(len(rows), "priority")
        assert list(rows[ROW_ID]) == list(lowest[ROW_ID])
    assert len(drawn) == size


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(1, 10**7), st.floats(0, 1e6), st.integers(0, 100)),
        min_size=1,
        max_size=30,
    ),
    st.integers(30, 10**5),
)
def test_allocation_is_exact_and_leaves_no_stratum_out(strata, size):
    counts, spreads, floors = np.array(strata, float).T
    sizes = allocate(counts, counts * spreads, floors, size)
    assert sizes.sum() == min(size, counts.sum())
    assert ((sizes >= 1) & (sizes <= counts)).all()
    if np.minimum(np.maximum(floors, 1), counts).sum() <= size:
        assert (sizes >= np.minimum(floors, counts)).all()


def test_every_row_of_a_stratum_is_equally_likely():
    chosen = pd.Series(
        [np.argmin(priorities(np.arange(20), seed)) for seed in range(4000)]
    ).value_counts()
    assert (
        (chosen - 200) ** 2 / 200
    ).sum() < 43.8  # The 99.9% point of chi-squared with 19 degrees.
