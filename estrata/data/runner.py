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
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TypeOptions,
)
from apache_beam.utils.interactive_utils import is_in_ipython

from estrata import storage
from estrata.errors import EstrataError, JobError, disk_full
from estrata.logging import quiet

MAX_LOCAL_THREADS = 8
ALL = 0  # Give elements this key to send them all to one worker.
_IDLE_SECONDS = 60  # How long a notebook's pipeline process waits for the next pipeline.

Pairs = list[tuple[Any, Any]]


def _local_workers(pieces: int, has_remote_io: bool) -> int:
    """Chooses the thread count. Threads suffice because Arrow and NumPy release the GIL."""
    useful_threads = pieces if has_remote_io else min(len(os.sched_getaffinity(0)), pieces // 2)
    return max(min(useful_threads, MAX_LOCAL_THREADS), 1)


def pipeline_options(
    arguments: Sequence[str], pieces: int = 1, has_remote_io: bool = False
) -> PipelineOptions:
    """Parses Beam's options. The default runner is local, uses the cores and downloads nothing."""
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
            direct.direct_num_workers = _local_workers(pieces, has_remote_io)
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


def temp_location(arguments: Sequence[str]) -> str | None:
    """Returns the folder that `--temp_location` names, which every worker can reach."""
    location: str | None = pipeline_options(arguments).view_as(GoogleCloudOptions).temp_location
    return location


def _pipeline(options: PipelineOptions) -> beam.Pipeline:
    is_fn_api = options.view_as(StandardOptions).runner == "FnApiRunner"
    if not is_fn_api or options.view_as(DirectOptions).direct_running_mode != "multi_processing":
        return beam.Pipeline(options=options)
    # This runner alone gives its worker processes no options, except through `provision_info`.
    from apache_beam.portability.api import beam_provision_api_pb2
    from apache_beam.runners.portability.fn_api_runner import fn_runner

    provision = beam_provision_api_pb2.ProvisionInfo()
    plugins = options.view_as(SetupOptions).beam_plugins
    provision.pipeline_options["beam:option:beam_plugins:v1"] = plugins
    runner = fn_runner.FnApiRunner(provision_info=fn_runner.ExtendedProvisionInfo(provision))
    return beam.Pipeline(runner, options)


def _run_quietly(*arguments: Any) -> None:
    with quiet():
        run(*arguments)


def _run_outside_notebook(*arguments: Any) -> None:
    """Calls `run` in a separate process, which later pipelines reuse.

    Under IPython, building any pipeline imports Beam's DataFrame API, which fails with pandas 3.
    """
    from joblib.externals.loky import get_reusable_executor

    executor = get_reusable_executor(
        1, timeout=_IDLE_SECONDS, env=dict(os.environ), initializer=os.chdir, initargs=[os.getcwd()]
    )
    try:
        executor.submit(_run_quietly, *arguments).result()
    except KeyboardInterrupt:
        executor.shutdown(kill_workers=True)
        raise


def run(
    build: Callable[[beam.Pipeline], object],
    arguments: Sequence[str],
    scratch: str,
    pieces: int = 1,
    paths: Sequence[str] = (),
) -> None:
    """Builds and runs a pipeline. If it fails, raises the first error from `saving_errors`.

    Args:
        build: Adds the steps to the pipeline.
        arguments: Beam's command-line options.
        scratch: A folder that every worker can write to.
        pieces: The number of tasks that can run at once, which limits the local threads.
        paths: Other paths that the pipeline reads or writes. Remote ones get more threads.
    """
    if is_in_ipython():
        return _run_outside_notebook(build, arguments, scratch, pieces, paths)
    has_remote_io = any(map(storage.is_remote, [scratch, *paths]))
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    # This logger prints a traceback for every error that Beam then raises.
    logging.getLogger("apache_beam.runners.common").setLevel(logging.CRITICAL)
    try:
        pipeline = _pipeline(pipeline_options(arguments, pieces, has_remote_io))
    except (ValueError, ImportError) as error:
        raise JobError(f"Beam cannot start: {error}") from None
    errors_folder = os.path.join(scratch, "faults")
    try:
        build(pipeline)
        result = pipeline.run()
        with getattr(result, "client", contextlib.nullcontext()):  # The Dask runner leaves it open.
            state = result.wait_until_finish()
        if state in ("FAILED", "CANCELLED"):
            raise EstrataError(f"The Beam job ended as {state}; see its runner's log.")
    except Exception as error:
        for name in storage.list_folder(errors_folder)[:1]:
            raise load(os.path.join(errors_folder, name)) from None
        if os.strerror(errno.ENOSPC) in str(error):  # A worker cannot save that error.
            raise disk_full(scratch) from None
        raise
    finally:
        storage.discard(errors_folder)


@contextlib.contextmanager
def saving_errors(scratch: str, order: str) -> Iterator[None]:
    """Saves a worker's error for `run` to raise, since runners wrap errors or only log them.

    Of several errors, `run` raises the one whose `order` sorts first.
    """
    try:
        yield
    except EstrataError as error:
        save(os.path.join(scratch, "faults", f"{order}-{uuid.uuid4().hex}"), error)
        raise


def save(path: str, value: object) -> None:
    storage.write_bytes(path, pickle.dumps(value))


def load(path: str) -> Any:
    return pickle.loads(storage.read_bytes(path))


_load_functions = functools.lru_cache(2)(load)


def _call_saved(path: str, name: str, *arguments: Any) -> Any:
    return _load_functions(path)[name](*arguments)


def by_file(scratch: str, **functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Saves functions to a file, and returns proxies that load them once in each process.

    Beam pickles a step's function several times for each worker, which is slow for one that holds
    a wide schema. The functions must be safe to call from several threads.
    """
    path = os.path.join(scratch, f"{uuid.uuid4().hex}.pickle")
    save(path, functions)
    return {name: functools.partial(_call_saved, path, name) for name in functions}


def keys(values: Iterable[Any]) -> Pairs:
    """Returns `(key, None)` pairs, so that the next `per_key` step runs once per key."""
    return [(key, None) for key in values]


def per_key(step: Callable[[Any, Any], Iterable[Any] | None]) -> beam.PTransform:
    """Waits for the earlier steps, then calls `step(key, values)` per key, on any worker."""
    return beam.GroupByKey() | beam.FlatMap(lambda group: step(*group))


def for_each(items: Iterable[Any], step: Callable[[Any], Iterable[Any]]) -> beam.PTransform:
    """Starts a pipeline by calling `step(item)` for each item, on any worker."""
    # Grouping spreads the items like `Reshuffle`, in fewer steps. Each takes 10 ms to set up.
    numbered = beam.Create(enumerate(items), reshuffle=False).with_output_types(tuple[int, Any])
    return numbered | per_key(lambda _, values: step(*values))


def chain(
    pipeline: beam.Pipeline, scratch: str, items: Iterable[Any], **steps: Callable[..., Any]
) -> beam.PCollection:
    """Adds the steps in order: the first as `for_each` of `items`, and the others as `per_key`."""
    (name, step), *others = by_file(scratch, **steps).items()
    outputs = pipeline | name >> for_each(items, step)
    for name, step in others:
        outputs |= name >> per_key(step)
    return outputs
