"""Joins concurrent requests along their first dimension, so that the model runs once for them."""

import collections
import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from estrata.errors import ServingError
from estrata.prediction.signatures import Arrays
from serving.errors import RequestError

Run = Callable[[str, Arrays, Sequence[str]], Arrays]


@dataclasses.dataclass(frozen=True)
class BatchingParameters:
    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    num_batch_threads: int = os.cpu_count() or 1
    allowed_batch_sizes: tuple[int, ...] = ()
    enable_large_batch_splitting: bool = False

    @classmethod
    def from_message(cls, message: Any) -> "BatchingParameters":
        given: Any = {
            f.name: v.value if f.message_type else tuple(v) for f, v in message.ListFields()
        }
        parameters = cls(**given)
        sizes = list(parameters.allowed_batch_sizes)
        if sizes and (sizes != sorted(set(sizes)) or sizes[-1] != parameters.max_batch_size):
            raise ServingError("allowed_batch_sizes must ascend to max_batch_size.")
        counts = ("max_batch_size", "max_enqueued_batches", "num_batch_threads")
        if any(getattr(parameters, name) < 1 for name in counts):
            raise ServingError("Batch sizes, queue lengths and thread counts must be positive.")
        return parameters


@dataclasses.dataclass
class _Batch:
    requests: list[Arrays] = dataclasses.field(default_factory=list)
    rows: int = 0
    full: threading.Event = dataclasses.field(default_factory=threading.Event)
    outputs: Future[Arrays] = dataclasses.field(default_factory=Future)


class Batcher:
    """The first request of a batch runs it, on its own thread; the others wait for their rows."""

    def __init__(self, run: Run, parameters: BatchingParameters) -> None:
        self._run, self._parameters = run, parameters
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(parameters.num_batch_threads)
        self._open: dict[Hashable, _Batch] = {}
        self._waiting: collections.Counter[str] = collections.Counter()

    def run(self, signature: str, inputs: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        sizes = {array.shape[:1] for array in inputs.values()}
        if not sizes or () in sizes:
            raise RequestError("Batching Run() input tensors must have at least one dimension")
        if len(sizes) > 1:
            raise RequestError("Batching Run() input tensors must have equal 0th-dimension size")
        (rows,), limit = sizes.pop(), self._parameters.max_batch_size
        if rows > limit and not self._parameters.enable_large_batch_splitting:
            raise RequestError(f"Task size {rows} is larger than maximum input batch size {limit}")
        if rows > limit:
            pieces = [
                self.run(signature, {n: x[i : i + limit] for n, x in inputs.items()}, outputs)
                for i in range(0, rows, limit)
            ]
            return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        key = (signature, tuple(outputs), tuple(inputs[name].shape[1:] for name in sorted(inputs)))
        batch, start, is_leader = self._join(key, signature, inputs, rows)
        if is_leader:
            self._lead(key, batch, signature, outputs)
        if batch.outputs.exception() and len(batch.requests) > 1:
            return self._run(signature, inputs, outputs)  # Retry alone: others may be at fault.
        return {name: array[start : start + rows] for name, array in batch.outputs.result().items()}

    def _join(
        self, key: Hashable, signature: str, inputs: Arrays, rows: int
    ) -> tuple[_Batch, int, bool]:
        with self._lock:
            batch = self._open.get(key)
            if batch is None or batch.rows + rows > self._parameters.max_batch_size:
                if self._waiting[signature] >= self._parameters.max_enqueued_batches:
                    raise RequestError("The batch scheduling queue is full", "UNAVAILABLE")
                if batch:
                    batch.full.set()
                batch = self._open[key] = _Batch()
                self._waiting[signature] += 1
            batch.requests.append(inputs)
            batch.rows += rows
            if batch.rows == self._parameters.max_batch_size:
                batch.full.set()
            return batch, batch.rows - rows, len(batch.requests) == 1

    def _lead(self, key: Hashable, batch: _Batch, signature: str, outputs: Sequence[str]) -> None:
        batch.full.wait(self._parameters.batch_timeout_micros / 1e6)
        with self._slots:  # The batch goes on filling while every slot is busy.
            with self._lock:
                self._waiting[signature] -= 1
                if self._open.get(key) is batch:
                    del self._open[key]
            try:
                batch.outputs.set_result(self._run_padded(batch, signature, outputs))
            except Exception as error:  # Raised in every caller's thread.
                batch.outputs.set_exception(error)

    def _run_padded(self, batch: _Batch, signature: str, outputs: Sequence[str]) -> Arrays:
        allowed = self._parameters.allowed_batch_sizes
        padded = next((size for size in allowed if size >= batch.rows > 0), batch.rows)
        joined = {}
        for name in batch.requests[0]:
            rows = np.concatenate([request[name] for request in batch.requests])
            joined[name] = np.concatenate([rows, rows[:1].repeat(padded - batch.rows, 0)])
        results = self._run(signature, joined, outputs)
        if any(array.shape[:1] != (padded,) for array in results.values()):
            raise RequestError(
                "A batched output must have one row for each input row", "FAILED_PRECONDITION"
            )
        return results
