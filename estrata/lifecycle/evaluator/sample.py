"""An evaluation sample that `estrata sample` drew."""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from estrata import storage
from estrata.errors import EstrataError, ModelError
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.training.inputs import call_with_accepted
from estrata.sampling import staleness
from estrata.sampling.sample_files import FORMAT, MANIFEST
from estrata.sampling.strata import SampleFile, Stratum


class Sample:
    """An evaluation sample: the folder that `estrata sample` wrote.

    Args:
        folder: A local path, or one in a bucket.

    Attributes:
        rows: The number of rows in the full evaluation set.
        size: The number of rows that were drawn.
        filenames: The files of drawn records.

    Example:
        sample = estrata.Sample("sample")
        eval_spec = tf.estimator.EvalSpec(sample.input_fn(read))
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = storage.absolute(os.fspath(folder))
        stored = self._manifest = storage.read_json(os.path.join(self.folder, MANIFEST))
        try:
            if stored["strata"] and stored["format"] > FORMAT:
                raise ModelError(f"{self.folder} was written by a newer estrata; upgrade.")
            self.strata = [Stratum.from_json(each, self.folder) for each in stored["strata"]]
            # The same few rows, in one file and then in several, to find batch-dependent metrics.
            self.probe = [SampleFile.from_json(each, self.folder) for each in stored["probe"]]
        except (TypeError, KeyError):
            raise NoSampleError(
                f"{self.folder} holds no sample. `estrata sample DATA -o DIR` draws one."
            ) from None
        self.parts = [part for stratum in self.strata for part in stratum.files]
        self.rows = sum(stratum.rows for stratum in self.strata)
        self.size = sum(part.rows for part in self.parts)
        self.filenames = [part.path for part in self.parts]

    def require_current(self) -> None:
        """Raises if the data has changed since the draw."""
        if not self._manifest.get("data"):
            return
        changes = staleness.changes(os.path.join(self.folder, MANIFEST), self._manifest)
        if changes is None:
            reports.warn_once(
                f"The data of the sample in {self.folder} cannot be reached from here, so the "
                "metrics are those of the data as it was when the sample was drawn."
            )
        elif changes:
            more = f", and {len(changes) - 1:,} more files differ" if changes[1:] else ""
            raise ModelError(
                f"The sample in {self.folder} is older than its data: {changes[0]}{more}. Its "
                "metrics would be those of the old data. Run `estrata sample` again."
            )

    def input_fn(self, read: Callable[..., Any]) -> Callable[..., Any]:
        """Returns an `input_fn` for an `EvalSpec`, whose metrics are weighted to the whole set.

        Args:
            read: From a list of file names to a `Dataset` of batches, as an `input_fn` returns. It
                may also take `mode`, `params` and `config`. It must read each record once.

        Example:
            sample.input_fn(lambda files: tf.data.TFRecordDataset(files).batch(128).map(parse))
        """

        def input_fn(mode: Any = None, params: Any = None, config: Any = None) -> Any:
            if (request := _request.get(None)) is None:
                raise ModelError(
                    "A sample's rows need their weights, so its input_fn works only in an "
                    "EvalSpec given to estrata.train_and_evaluate, or in the estimator.evaluate of "
                    "a program that `python -m estrata` runs."
                )
            request.sample = self
            reader = functools.partial(read, request.paths or list(self.filenames))
            return call_with_accepted(reader, mode=mode, params=params, config=config)

        vars(input_fn)["sample"] = self
        return input_fn


class NoSampleError(EstrataError):
    pass


@dataclasses.dataclass
class SampleRequest:
    """Passes `paths` to a sample's input_fn through any wrappers, and brings `sample` back."""

    paths: list[str] | None
    sample: Sample | None = None


_request = contextvars.ContextVar[SampleRequest]("request")


@contextlib.contextmanager
def requested(paths: list[str] | None = None) -> Iterator[SampleRequest]:
    """Allows a sample's input_fn to be called. The caller must apply the weights."""
    token = _request.set(SampleRequest(paths))
    try:
        yield _request.get()
    finally:
        _request.reset(token)
