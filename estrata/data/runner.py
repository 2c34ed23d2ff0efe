"""Running Beam pipelines on any runner."""

import contextlib
import errno
import functools
import logging
import os
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TypeOptions,
)
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners.portability.fn_api_runner.fn_runner import (
    ExtendedProvisionInfo,
    FnApiRunner,
)
from apache_beam.runners.worker import statesampler

from estrata import storage
from estrata.errors import EstrataError, JobError, disk_full

MOST_LOCAL_THREADS = 8
_SAMPLING_MS = 4
ALL = 0  # The key of elements that one worker is to receive together.

Pairs = list[tuple[Any, Any]]


def _local_workers(pieces: int, waits_on_store: bool) -> int:
    """Threads, since Arrow and NumPy release the interpreter lock."""
    useful = pieces if waits_on_store else min(len(os.sched_getaffinity(0)), pieces // 2)
    return max(min(useful, MOST_LOCAL_THREADS), 1)


def pipeline_options(
    arguments: Sequence[str], pieces: int = 1, waits_on_store: bool = False
) -> PipelineOptions:
    """Beam options whose default runner is local, uses the cores, and downloads nothing."""
    try:
        options = PipelineOptions(list(arguments))
        standard = options.view_as(StandardOptions)
        direct = options.view_as(DirectOptions)
    except SystemExit:
        raise JobError(f"Beam did not accept the options {' '.join(arguments)}") from None
    if standard.runner == "DaskRunner":  # Beam ships it, but does not know it by name.
        from apache_beam.runners.dask import dask_runner

        options = PipelineOptions(list(arguments))  # Now with Dask's own options.
        options.view_as(StandardOptions).runner = f"{dask_runner.__name__}.DaskRunner"
    elif standard.runner is None:
        standard.runner = "FnApiRunner"  # DirectRunner would first try to download Prism.
        if not any(argument.startswith("--direct_") for argument in arguments):
            direct.direct_num_workers = _local_workers(pieces, waits_on_store)
    # Checking type hints is a tenth of a small pipeline's time, and the steps declare none.
    options.view_as(TypeOptions).pipeline_type_check = False
    # A worker process may have the user's `trainer` first on its path.
    setup = options.view_as(SetupOptions)
    setup.beam_plugins = ["estrata.process.own_packages", *(setup.beam_plugins or [])]
    return options


def is_local(arguments: Sequence[str]) -> bool:
    """Whether every worker is on this machine."""
    runner = pipeline_options(arguments).view_as(StandardOptions).runner
    return runner in ("FnApiRunner", "DirectRunner")


def _pipeline(options: PipelineOptions) -> beam.Pipeline:
    if options.view_as(StandardOptions).runner != "FnApiRunner":
        return beam.Pipeline(options=options)
    # Unlike other runners, it passes no option to its worker processes unless it is given them so.
    provision = beam_provision_api_pb2.ProvisionInfo()
    provision.pipeline_options["beam:option:beam_plugins:v1"] = options.view_as(
        SetupOptions
    ).beam_plugins
    return beam.Pipeline(FnApiRunner(provision_info=ExtendedProvisionInfo(provision)), options)


@contextlib.contextmanager
def _as_outside_a_notebook() -> Iterator[None]:
    """To label steps by cell, Beam loads its interactive runner, which fails beside pandas 3."""
    stock = beam.pipeline.alter_label_if_ipython
    beam.pipeline.alter_label_if_ipython = lambda *_: None
    try:
        yield
    finally:
        beam.pipeline.alter_label_if_ipython = stock


@contextlib.contextmanager
def _with_prompt_stages() -> Iterator[None]:
    """A local stage ends only when the thread that times it wakes, by default after up to 0.2 s."""
    start = statesampler.StateSampler.__init__
    stock, start.__defaults__ = start.__defaults__, (_SAMPLING_MS,)
    try:
        yield
    finally:
        start.__defaults__ = stock


@contextlib.contextmanager
def running(
    arguments: Sequence[str], scratch: str, pieces: int = 1, places: Sequence[str] = ()
) -> Iterator[beam.Pipeline]:
    """Runs a pipeline, and raises what its workers left with `reporting`, which runners bury.

    `places` are where it reads or writes, other than `scratch`.
    """
    waits_on_store = any(map(storage.is_remote, [scratch, *places]))
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    # It logs a traceback for every error that it then raises.
    logging.getLogger("apache_beam.runners.common").setLevel(logging.CRITICAL)
    faults = os.path.join(scratch, "faults")
    try:
        try:
            pipeline = _pipeline(pipeline_options(arguments, pieces, waits_on_store))
        except (ValueError, ImportError) as error:
            raise JobError(f"Beam cannot start: {error}") from None
        with _as_outside_a_notebook():
            yield pipeline
        with _with_prompt_stages():
            result = pipeline.run()
        with getattr(result, "client", contextlib.nullcontext()):  # The Dask runner leaves it open.
            state = result.wait_until_finish()
        if state in ("FAILED", "CANCELLED"):
            raise EstrataError(f"The Beam job ended as {state}; see its runner's log.")
    except Exception as error:
        for name in storage.list_folder(faults)[:1]:
            raise pickle.loads(storage.read_bytes(os.path.join(faults, name))) from None
        if os.strerror(errno.ENOSPC) in str(error):  # That leaves no room for a note.
            raise disk_full(scratch) from None
        raise
    finally:
        storage.discard(faults)


def run(
    build: Callable[[beam.Pipeline], object],
    arguments: Sequence[str],
    scratch: str,
    pieces: int = 1,
    places: Sequence[str] = (),
) -> None:
    with running(arguments, scratch, pieces, places) as pipeline:
        build(pipeline)


def save(path: str, value: object) -> None:
    storage.write_bytes(path, pickle.dumps(value))


def load(path: str) -> Any:
    return pickle.loads(storage.read_bytes(path))


@contextlib.contextmanager
def reporting(scratch: str, order: str) -> Iterator[None]:
    try:
        yield
    except EstrataError as error:
        name = f"{order}-{uuid.uuid4().hex}"
        storage.write_bytes(os.path.join(scratch, "faults", name), pickle.dumps(error))
        raise


@functools.lru_cache(2)
def _functions_in(path: str) -> dict[str, Callable[..., Any]]:
    return dict(load(path))


def _call_stored(path: str, name: str, *arguments: Any) -> Any:
    return _functions_in(path)[name](*arguments)


def by_file(scratch: str, **functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Stand-ins for functions that hold much, such as a wide schema, and that threads may share.

    Beam would pack and unpack all of it several times for each step and worker.
    """
    path = os.path.join(scratch, f"{uuid.uuid4().hex}.pickle")
    save(path, functions)
    return {name: functools.partial(_call_stored, path, name) for name in functions}


def _keyed(step: Callable[[Any], Iterable[tuple[int, Any]]]) -> beam.PTransform:
    return beam.FlatMap(lambda item: step(item)).with_output_types(tuple[int, Any])


def each(work: Callable[[Any], Iterable[Any]]) -> beam.PTransform:
    # Behind a lambda, so that Beam makes no coder from annotations that it half understands.
    return beam.FlatMap(lambda item: work(item)).with_output_types(Any)


def keys(values: Iterable[Any]) -> Pairs:
    return [(key, None) for key in values]


def create_keys(values: Iterable[Any]) -> beam.PTransform:
    """Starts a pipeline with one task for each key, for `per_key` to share out."""
    return beam.Create(keys(values), reshuffle=False)


def per_key(step: Callable[[Any, Any], Iterable[Any] | None]) -> beam.PTransform:
    """Waits for the steps before it, then calls `step(key, values)` for each key, on any worker."""
    return beam.GroupByKey() | beam.FlatMap(lambda group: step(*group))


def spread_out(pipeline: beam.Pipeline, name: str, items: Sequence[Any]) -> beam.PCollection:
    """Each item is a unit of work that any worker may take."""
    numbered = beam.Create(list(enumerate(items)), reshuffle=False)
    return (
        pipeline
        | name >> numbered.with_output_types(tuple[int, Any])
        | f"Share {name}" >> beam.GroupByKey()
        | f"Unkey {name}" >> each(lambda group: group[1])
    )


def _on_group(work: Callable[[Any], Iterable[Any]], group: tuple[int, Any]) -> Iterator[Any]:
    for item in group[1]:
        yield from work(item)


def _to_one(work: Callable[[Any], Iterable[Any]], item: Any) -> Iterator[tuple[int, Any]]:
    return ((0, result) for result in work(item))


def _to_many(plan: Callable[[Any], Iterable[Any]], group: tuple[int, Any]) -> Iterator[Any]:
    return enumerate(plan(group[1]))


def in_rounds(
    items: beam.PCollection, **steps: Callable[[Any], Iterable[Any]]
) -> beam.PCollection | None:
    """Steps take turns. One works on each item, on any worker; the next is given all the results.

    What that yields are the next round's items. Each step is a single function to Beam, which takes
    10 ms to set one up. The result is what the last step yields, if that works on each item.
    """
    for place, (name, step) in enumerate(steps.items()):
        is_last = place == len(steps) - 1
        if place % 2:
            items |= f"Wait for {name}" >> beam.GroupByKey()
            items |= name >> _keyed(functools.partial(_to_many, step))
            continue
        if place:
            items |= f"Share {name}" >> beam.GroupByKey()
            step = functools.partial(_on_group, step)
        items |= name >> (each(step) if is_last else _keyed(functools.partial(_to_one, step)))
    return items if len(steps) % 2 else None
