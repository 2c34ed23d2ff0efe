"""An evaluation sample that `estrata sample` drew."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from estrata.errors import ModelError
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.training.inputs import call_with_accepted
from estrata.sampling.stored import StoredSample


class Sample(StoredSample):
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

    def require_current(self) -> None:
        """Raises if the data has changed since the draw."""
        self.check_data(reports.warn_once)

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
