"""Sampling a CSV by one column, beside ReadFromText with Sample.FixedSizePerKey."""

import functools
from collections.abc import Callable
from pathlib import Path

import apache_beam as beam
import pandas as pd
import pyarrow as pa

from benchmarks.common import interleaved, print_table, seconds
from estrata.data.arrow_files import read_parquet
from estrata.data.pipelines import ReadTable
from estrata.data.runner import pipeline_options
from estrata.sampling.pilot import Pilot
from estrata.sampling.transform import StratifiedSample
from examples.flights import write_demo
from tests.support import prepare
from trainer.data.manifest import Prepared
from trainer.data.sampler import sampling_target
from trainer.job import load_job

COPIES = 24


def main(folder: Path) -> None:
    job_file = write_demo(folder)
    data = load_job(str(job_file)).data
    flights = (
        pd.read_csv(data.train[0], usecols=[*data.features, *data.label]).dropna().convert_dtypes()
    )
    header, _, body = flights.to_csv(index=False).partition("\n")
    Path(path := str(folder / "flights.csv")).write_text(f"{header}\n{body * COPIES}")
    rows = len(flights) * COPIES
    index = list(flights).index("carrier")
    size = 625 * flights["carrier"].nunique()

    def ours(workers: int) -> None:
        with beam.Pipeline(
            options=pipeline_options([f"--direct_num_workers={workers}"])
        ) as pipeline:
            _ = pipeline | ReadTable(path) | StratifiedSample(size, "carrier", "equal")

    def stock(workers: int) -> None:
        mode = ["--direct_running_mode=multi_processing"] * (workers > 1)
        with beam.Pipeline(
            options=pipeline_options([f"--direct_num_workers={workers}", *mode])
        ) as pipeline:
            _ = (
                pipeline
                | beam.io.ReadFromText(path, skip_header_lines=1)
                | beam.Map(lambda line: (line.split(",")[index], line))
                | beam.combiners.Sample.FixedSizePerKey(625)
            )

    def speed(run: Callable[[int], None], workers: int) -> float:
        return rows / seconds(lambda: run(workers))

    manifest, table = prepare(job_file), []
    sample = pa.concat_tables(
        [
            read_parquet(Prepared(str(folder / "run")).eval_file(i))
            for i in range(manifest.eval_files)
        ]
        * 2
    )
    pilots: list[Pilot] = []
    for workers in (1, 2):
        speeds = interleaved(
            {run.__name__: functools.partial(speed, run, workers) for run in (ours, stock)}
        )
        table.append(
            [
                workers,
                f"{speeds['ours']:,.0f}",
                f"{speeds['stock']:,.0f}",
                f"{speeds['ours'] / speeds['stock']:.1f}",
            ]
        )
    print_table([f"Workers, on {rows:,} rows", "estrata rows/s", "stock rows/s", "ratio"], table)
    given = manifest.table.features, sampling_target(manifest.table), manifest.statistics
    fitting = seconds(lambda: pilots.append(Pilot(*given, sample, 0)))
    scoring = sample.num_rows / seconds(lambda: pilots[0].relative_loss(sample))
    print(f"The pilot takes {fitting:.1f} s to fit, and scores {scoring:,.0f} evaluation rows/s.")
