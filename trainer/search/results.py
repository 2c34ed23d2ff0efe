"""A search's results as a table, an xarray dataset and a page."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from estrata import storage
from estrata.errors import EstrataError
from trainer.commands import terminal
from trainer.evaluation import plots
from trainer.evaluation.report import render
from trainer.runs.recognition import REPORT
from trainer.runs.written import Written
from trainer.search.staging import Index, folder_of

_SETTINGS = ["layers", "width", "learning_rate", "activation", "batch_size"]
_LISTED_ROWS = 300


def _keys(index: Index) -> pd.DataFrame:
    """A row for each partition: its values and its coordinates."""
    columns = {}
    for name, values in index.key_rows.to_pandas().items():
        is_whole = values.dtype.kind == "f" and (values % 1 == 0).all()
        columns[name] = values.astype(int) if is_whole else values
    for place, name in enumerate(index.coordinate_names):
        columns.setdefault(name, np.array([point[place] for point in index.coordinates], float))
    return pd.DataFrame(columns, pd.RangeIndex(len(index.keys)))


def _measures(index: Index, job_dir: str, outcomes: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Indexed by partition number and output."""
    rows = {}
    for number, (key, outcome) in enumerate(zip(index.keys, outcomes, strict=True)):
        model = os.path.join(folder_of(job_dir, key), "model").removeprefix(job_dir).lstrip("/")
        for label in index.table.labels:
            rows[number, label.name] = {
                "status": outcome["status"],
                **outcome.get("settings", {}),
                **{f"{part}_rows": count for part, count in outcome.get("rows", {}).items()},
                **{
                    f"{part}_{name}": value
                    for part in ("validation", "test")
                    for name, value in outcome.get(part, {}).get(label.name, {}).items()
                },
                "model": model if outcome["status"] == "done" else "",
                "error": outcome.get("error", ""),
            }
    frame = pd.DataFrame(
        list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["partition", "output"])
    )
    return frame.astype(
        {name: float for name in frame if name.startswith(("validation_", "test_"))}
    )


def _write_dataset(
    path: str, keys: pd.DataFrame, measures: pd.DataFrame, dimensions: list[str]
) -> None:
    dataset = measures.fillna({"activation": ""} if "activation" in measures else {}).to_xarray()
    for name in [
        name
        for name in dataset
        if name in (*_SETTINGS, "status", "model", "error") or name.endswith("_rows")
    ]:
        dataset[name] = dataset[name].isel(output=0, drop=True)
    # NetCDF allows neither a slash nor a second variable of the same name.
    names = {name: str(name).replace("/", "_") + "_" * (name in dataset.variables) for name in keys}
    dataset = dataset.assign_coords(
        {names[name]: ("partition", keys[name].to_numpy()) for name in keys}
    )
    # Partitions that fill most of a grid go back onto it.
    if (
        dimensions
        and not keys[dimensions].isna().any().any()
        and keys[dimensions].nunique().prod() <= 20 * len(keys)
    ):
        axes = [names[name] for name in dimensions]
        blanks = {name: "" for name in dataset if dataset[name].dtype.kind not in "if"}
        dataset = (
            dataset.swap_dims(partition=axes[0]).drop_vars("partition")
            if len(axes) == 1
            else dataset.set_index(partition=axes).unstack(fill_value=blanks)
        )
    with tempfile.TemporaryDirectory() as folder:
        dataset.drop_encoding().to_netcdf(local := os.path.join(folder, "results.nc"))
        storage.copy(local, path)


def _maps(index: Index, keys: pd.DataFrame, measures: pd.DataFrame, metric: str) -> plots.Plots:
    figures = plots.Plots()
    for label in index.table.labels[:12] if metric in measures else ():
        values = measures[metric].xs(label.name, level="output")
        title = f"{metric.replace('_', ' ')} of {label.name}"
        if not index.coordinate_names:
            with figures.add(title, metric, "partitions") as axes:
                axes.hist(values.dropna(), 30, color=plots.BLUE)
            continue
        y, x = index.coordinate_names
        with figures.add(title, x, y) as axes:
            size = float(np.clip(8000 / len(keys), 2, 90))
            axes.scatter(
                keys[x][values.isna()], keys[y][values.isna()], size, plots.GREY, marker="x"
            )
            axes.figure.colorbar(
                axes.scatter(
                    keys[x], keys[y], size, values, marker="s", rasterized=len(keys) > 2000
                )
            )
    return figures


def write_results(
    written: Written, drafts: str, index: Index, outcomes: Sequence[dict[str, Any]]
) -> None:
    from trainer.prediction.predict import write_output

    job_dir, keys = written.folder, _keys(index)
    measures = _measures(index, job_dir, outcomes)
    table = keys.join(measures.reset_index("output"), lsuffix="_")
    write_output(
        os.path.join(drafts, "results.csv"),
        pa.Table.from_pandas(table.convert_dtypes(), preserve_index=False).to_batches(),
    )
    _write_dataset(
        os.path.join(drafts, "results.nc"),
        keys,
        measures,
        [column.name for column in index.partition_columns],
    )

    metric = index.table.head.loss_metric
    counts = pd.Series([outcome["status"] for outcome in outcomes]).value_counts().to_dict()
    shown = [
        name
        for name in table
        if name.startswith(("validation_", "test_")) and not name.endswith("_rows")
    ]
    medians = measures[shown].groupby("output", sort=False).median()
    others = [name for name in shown if not name.endswith(metric)]
    listed = table.drop(columns=["model", *others])[:_LISTED_ROWS].convert_dtypes()
    page = render(
        "search.html",
        labels=[label.name for label in index.table.labels],
        counts=counts,
        plots=_maps(
            index,
            keys,
            measures,
            f"test_{metric}" if f"test_{metric}" in measures else f"validation_{metric}",
        ),
        medians=medians.reset_index(),
        table=listed.astype(object).where(listed.notna(), ""),
        total=len(table),
    )
    storage.write_bytes(os.path.join(drafts, REPORT), page)
    written.publish(drafts)

    terminal.say(", ".join(f"{count:,} {status}" for status, count in counts.items()))
    causes = [outcome["error"] for outcome in outcomes if "error" in outcome]
    if "done" not in counts:
        raise EstrataError(
            f"No partition has a model. {causes[0] if causes else 'None has a labelled row.'}"
        )
    if causes:
        terminal.say(f"The first failure: {causes[0]}")
    terminal.show_table(
        ["median over partitions", *medians.index],
        ([name, *map(terminal.number, medians[name])] for name in medians),
    )
    terminal.say(f"Results: {terminal.short_path(job_dir)}/results.csv, results.nc and {REPORT}")
