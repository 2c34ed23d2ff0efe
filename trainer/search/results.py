"""A search's results as a table, an xarray dataset and a page."""

import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from estrata import storage
from estrata.evaluation import plots
from estrata.evaluation.report import render
from estrata.prediction.output_files import write_output
from trainer.runs.partitions import SearchIndex, partition_folder
from trainer.runs.results import REPORT

_METRIC_PREFIXES = ("validation_", "test_")
_SETTINGS = ["layers", "width", "learning_rate", "activation", "batch_size", "run_settings"]
_LISTED_ROWS = 300


def _keys(index: SearchIndex) -> pd.DataFrame:
    """Returns a row for each partition, with its key and its coordinates."""
    columns = {}
    for name, values in index.key_rows.to_pandas().items():
        is_integer = values.dtype.kind == "f" and (values % 1 == 0).all()
        columns[name] = values.astype(int) if is_integer else values
    for axis, name in enumerate(index.coordinate_names):
        columns.setdefault(name, np.array([point[axis] for point in index.coordinates], float))
    return pd.DataFrame(columns, pd.RangeIndex(len(index.keys)))


def _metrics_table(index: SearchIndex, results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Returns the settings and metrics, indexed by partition number and label."""
    rows = {}
    for number, (key, result) in enumerate(zip(index.keys, results, strict=True)):
        model = os.path.join(partition_folder("", key), "model")
        settings = result.get("run_settings")
        for label in index.table.labels:
            row = rows[number, label.name] = {"status": result["status"]}
            row |= result.get("settings", {})
            row |= {f"{part}_rows": count for part, count in result.get("rows", {}).items()}
            for part in ("validation", "test"):
                for name, value in result.get(part, {}).get(label.name, {}).items():
                    row[f"{part}_{name}"] = value
            row["model"] = model if result["status"] == "done" else ""
            row["error"] = result.get("error", "")
            row["run_settings"] = json.dumps(settings) if settings else ""
    row_index = pd.MultiIndex.from_tuples(rows, names=["partition", "output"])
    frame = pd.DataFrame(list(rows.values()), row_index)
    return frame.astype({name: float for name in frame if name.startswith(_METRIC_PREFIXES)})


def _write_dataset(
    path: str, keys: pd.DataFrame, metrics: pd.DataFrame, dimensions: list[str]
) -> None:
    dataset = metrics.fillna({"activation": ""} if "activation" in metrics else {}).to_xarray()
    for name in list(dataset):
        if name in (*_SETTINGS, "status", "model", "error") or name.endswith("_rows"):
            dataset[name] = dataset[name].isel(output=0, drop=True)
    names = {}
    for name in keys:  # NetCDF allows neither a slash nor a second variable of the same name.
        names[name] = name.replace("/", "_") + ("_" if name in dataset.variables else "")
    dataset = dataset.assign_coords({names[n]: ("partition", keys[n].to_numpy()) for n in keys})
    # Unless the grid would be nearly empty, the partition columns become its dimensions.
    grid, axes = keys[dimensions], [names[name] for name in dimensions]
    if axes and grid.notna().all().all() and grid.nunique().prod() <= 20 * len(keys):
        if len(axes) == 1:
            dataset = dataset.swap_dims(partition=axes[0]).drop_vars("partition")
        else:
            blanks = {name: "" for name in dataset if dataset[name].dtype.kind not in "if"}
            dataset = dataset.set_index(partition=axes).unstack(fill_value=blanks)
    with tempfile.TemporaryDirectory() as folder:
        dataset.drop_encoding().to_netcdf(local := os.path.join(folder, "results.nc"))
        storage.copy(local, path)


def _maps(
    index: SearchIndex, keys: pd.DataFrame, metrics: pd.DataFrame, metric: str
) -> plots.Plots:
    figures = plots.Plots()
    for label in index.table.labels[:12] if metric in metrics else ():
        values = metrics[metric].xs(label.name, level="output")
        title = f"{metric.replace('_', ' ')} of {label.name}"
        if not index.coordinate_names:
            with figures.add(title, metric, "partitions") as axes:
                axes.hist(values.dropna(), 30, color=plots.BLUE)
            continue
        y, x = index.coordinate_names
        with figures.add(title, x, y) as axes:
            size = float(np.clip(8000 / len(keys), 2, 90))
            absent, is_large = keys[values.isna()], len(keys) > 2000
            axes.scatter(absent[x], absent[y], size, plots.GREY, marker="x")
            points = axes.scatter(keys[x], keys[y], size, values, marker="s", rasterized=is_large)
            axes.figure.colorbar(points)
    return figures


def write_results(
    folder: str, index: SearchIndex, results: Sequence[dict[str, Any]], counts: dict[str, int]
) -> pd.DataFrame:
    """Writes the table, the dataset and the report, and returns the metrics' medians.

    `counts` is the number of partitions with each status.
    """
    keys, metrics = _keys(index), _metrics_table(index, results)
    table = keys.join(metrics.reset_index("output"), lsuffix="_")
    rows = pa.Table.from_pandas(table.convert_dtypes(), preserve_index=False)
    write_output(os.path.join(folder, "results.csv"), rows.to_batches())
    dimensions = [column.name for column in index.partition_columns]
    _write_dataset(os.path.join(folder, "results.nc"), keys, metrics, dimensions)

    metric = index.table.eval_task.loss_metric
    plotted = f"test_{metric}" if f"test_{metric}" in metrics else f"validation_{metric}"
    shown = [name for name in table if name.startswith(_METRIC_PREFIXES)]
    shown = [name for name in shown if not name.endswith("_rows")]
    medians = metrics[shown].groupby("output", sort=False).median()
    others = [name for name in shown if not name.endswith(metric)]
    listed = table.drop(columns=["model", "run_settings", *others])[:_LISTED_ROWS].convert_dtypes()
    page = render(
        __package__,
        "search.html",
        labels=[label.name for label in index.table.labels],
        counts=counts,
        plots=_maps(index, keys, metrics, plotted),
        medians=medians.reset_index(),
        table=listed.astype(object).where(listed.notna(), ""),
        total=len(table),
    )
    storage.write_bytes(os.path.join(folder, REPORT), page)
    return medians
