"""`estrata search`: splits the data into partitions, and tunes the unfinished ones on Dask."""

import collections
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import distributed
import pandas as pd

from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.errors import EstrataError, JobError
from estrata.logging import quiet
from trainer.data.advice import values_in_export
from trainer.data.changes import changed_settings, describe, excluding
from trainer.data.preparation import provenance
from trainer.data.schema import Schema
from trainer.runs.ownership import owning
from trainer.runs.partitions import (
    SEARCH_INDEX,
    SearchIndex,
    partition_folder,
    partition_result,
    read_index,
)
from trainer.runs.recognition import MODEL_FILES
from trainer.runs.results import REPORT, RESULT
from trainer.runs.unused_settings import reject_unused, unused_in_search
from trainer.runs.written_files import WrittenFiles
from trainer.search import results, staging
from trainer.settings import Job

Say = Callable[[str], None]
_WORKER_WAIT_SECS = 300
_LINE_SECS = 5
_WORKER_ENVIRONMENT = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


def _is_finished(folder: str) -> bool:
    return partition_result(folder)["status"] in ("done", "empty")


def _record_failure(folder: str, error: BaseException) -> None:
    cause = str(error) if isinstance(error, EstrataError) else f"{type(error).__name__}: {error}"
    storage.write_json(os.path.join(folder, RESULT), {"status": "failed", "error": cause[:2000]})


@quiet()
def _search_on_worker(job: Job, schema: Schema, folder: str) -> None:
    """Searches one partition, unless it is finished: Dask reruns the tasks of a lost worker."""
    if not storage.exists(os.path.join(folder, "rows")):
        raise JobError(
            f"A Dask worker cannot see {folder}. The job folder must be on shared storage."
        )
    if _is_finished(folder):
        return
    from trainer.search.partition import search_partition

    try:
        storage.write_json(os.path.join(folder, RESULT), search_partition(job, schema, folder))
    except Exception as error:  # One partition's failure must not stop the rest.
        _record_failure(folder, error)


@contextlib.contextmanager
def _client(scheduler: str | None, partitions: int) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        cluster = scheduler or stack.enter_context(
            distributed.LocalCluster(
                n_workers=min(partitions, len(os.sched_getaffinity(0))),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
                env=_WORKER_ENVIRONMENT,
            )
        )
        try:
            client = stack.enter_context(distributed.Client(cluster, timeout=30))
            client.wait_for_workers(1, _WORKER_WAIT_SECS)
        except (OSError, ValueError) as error:
            raise EstrataError(f"Cannot use the Dask cluster at {scheduler}: {error}") from None
        yield client


def _as_completed(client: Any, futures: list[Any]) -> Iterator[Any]:
    """Yields futures as they finish, and gives up on a cluster that stays without workers."""
    pending, had_worker_at = set(futures), time.monotonic()
    while pending:
        try:
            done, pending = distributed.wait(pending, _LINE_SECS, "FIRST_COMPLETED")
        except distributed.TimeoutError:
            if client.nthreads():
                had_worker_at = time.monotonic()
            elif time.monotonic() - had_worker_at > _WORKER_WAIT_SECS:
                raise EstrataError(
                    f"The Dask cluster has had no worker for {_WORKER_WAIT_SECS} s."
                ) from None
        else:
            had_worker_at = time.monotonic()
            yield from done


def _search(job: Job, schema: Schema, folders: list[str], scheduler: str | None, say: Say) -> None:
    with _client(scheduler, len(folders)) as client:
        futures = {
            client.submit(_search_on_worker, job, schema, path, pure=False): path
            for path in folders
        }
        next_line = time.monotonic()
        for count, future in enumerate(_as_completed(client, list(futures)), 1):
            try:
                future.result()
            except distributed.KilledWorker as error:  # Several workers died running this task.
                if not _is_finished(futures[future]):
                    _record_failure(futures[future], error)
            if time.monotonic() >= next_line or count == len(folders):
                next_line = time.monotonic() + _LINE_SECS
                say(f"{count:,} of {len(folders):,} partitions")


def _stage_once(job: Job, written: WrittenFiles, paths: list[str], say: Say) -> SearchIndex:
    """Writes the partitions' rows, or checks that those already written are this job's."""
    job_dir = written.folder
    if index := read_index(job_dir):
        changes = changed_settings(index.settings, staging.search_settings(job))
        changes += provenance.changed_files(index.sources, {"train": paths})
        if changes := excluding(changes, unused_in_search(job)):
            raise JobError(
                f"{job_dir} holds a search with other data or settings: "
                f"{describe(changes)}. Choose another --job-dir."
            )
        return index
    say(f"Reading {paths[0]}")
    with written.drafts() as drafts:
        index = staging.stage(job, drafts, paths)
        written.remove("partitions/.*")
        written.publish(drafts)
    written.write(SEARCH_INDEX, json.dumps(index.model_dump(mode="json"), indent=1).encode())
    return index


def _clear_outputs(written: WrittenFiles, folders: list[str]) -> None:
    outputs = [RESULT, *(f"model/{name}" for name in MODEL_FILES)]
    names = [f"partitions/{os.path.basename(path)}/{name}" for path in folders for name in outputs]
    written.require_free(names)
    written.remove_named(names)


@contextlib.contextmanager
def dask_executor(scheduler: str) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`, which runs the function on a Dask cluster."""
    with _client(scheduler, 1) as client:

        def call(*task: Any) -> Any:
            return next(_as_completed(client, [client.submit(*task, pure=False)])).result()

        yield call


def run_search(job: Job, job_dir: str, scheduler: str | None, say: Say) -> pd.DataFrame:
    """Runs a partitioned search. Returns each metric's median, with a row for each label."""
    reject_unused(job, unused_in_search(job))
    paths = find_files(job.data.train)
    with owning(job_dir, "search") as written:
        written.require_free(["results.csv", "results.nc", REPORT], ["partitions"])
        index = _stage_once(job, written, paths, say)
        folders = [partition_folder(job_dir, key) for key in index.keys]
        missing = [folder for folder in folders if not _is_finished(folder)]
        _clear_outputs(written, missing)
        say(
            f"{len(folders):,} partitions, {len(missing):,} to search, with {job.search.trials} "
            "trials each"
        )
        for line in values_in_export(index.table):
            say(line)
        if missing:
            _search(job, index.table, missing, scheduler, say)
        outcomes = list(map(partition_result, folders))
        counts = dict(collections.Counter(result["status"] for result in outcomes).most_common())
        with written.drafts() as drafts:
            medians = results.write_results(drafts, index, outcomes, counts)
            written.publish(drafts)
    say(", ".join(f"{count:,} {status}" for status, count in counts.items()))
    errors = [result["error"] for result in outcomes if "error" in result]
    if "done" not in counts:
        cause = errors[0] if errors else "None has a labelled row."
        raise EstrataError(f"No partition has a model. {cause}")
    if errors:
        say(f"The first failure: {errors[0]}")
    return medians
