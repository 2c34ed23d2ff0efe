"""Runs the roles as the workers of one Ray Train run."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from estrata import storage
from estrata.engines.slots import Report, run_slot, run_with_ticks, too_few_slots
from estrata.engines.work import Work
from estrata.errors import EstrataError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.process.environment import variables

_GATHER_SECS = 900
_REMOTE_POLL_SECS = 10
_ledger = functools.cache(Ledger)  # Reused, since a ledger caches which records it has read.
_LOCAL_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _AllGather:
    """An actor that collects a value from every slot. Ray Train has no all-gather of its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rounds: dict[str, tuple[dict[int, Any], asyncio.Event]] = {}
        self._last: list[Any] = []

    async def gather(self, key: str, index: int, value: Any) -> list[Any]:
        values, full = self._rounds.setdefault(key, ({}, asyncio.Event()))
        values[index] = value
        if len(values) == self._size:
            self._last = [values[i] for i in range(self._size)]
            del self._rounds[key]
            full.set()
        await full.wait()
        return [values[i] for i in range(self._size)]

    async def last(self) -> list[Any]:
        return self._last


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Runs Ray on loopback, with no usage statistics and no request to a cloud's metadata server.

    Args:
        cpus: The CPUs that Ray may schedule. Each role takes one, the evaluator included.

    Example:
        >>> with local_ray(cpus=4):
        ...     result = Engine("ray").call(train, workers=1)
    """
    with tempfile.TemporaryDirectory(prefix="estrata-ray-") as home:
        # Without this file Ray probes each cloud's metadata server, even with statistics off.
        bootstrap = os.path.join(home, "ray_bootstrap_config.yaml")
        storage.write_bytes(bootstrap, b"provider: {type: local}\n")
        with variables(_LOCAL_VARIABLES | {"HOME": home}):
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
            )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def connected(address: str | None, roles: int) -> Iterator[dict[str, str]]:
    """Connects to Ray or starts it, and yields the environment variables that roles need."""
    address = address or os.environ.get("RAY_ADDRESS")
    environment = {}
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized() and address:
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise EstrataError(f"Cannot reach Ray at {address}: {error}") from None
            stack.callback(ray.shutdown)
        elif not ray.is_initialized():
            environment = {"HOME": os.path.expanduser("~")}
            stack.enter_context(local_ray(max(roles, os.cpu_count() or 1)))
        if (cpus := int(ray.cluster_resources().get("CPU", 0))) < roles:
            raise too_few_slots("Ray", roles, cpus)
        yield environment


def _copied_checkpoint(model_dir: str, step: int, folder: str) -> Any:
    """A step's checkpoint, copied for Ray, or None if the chief has already deleted it."""
    with contextlib.suppress(FileNotFoundError):
        for name in storage.list_folder(model_dir):
            if name.startswith(f"model.ckpt-{step}."):
                storage.copy(os.path.join(model_dir, name), os.path.join(folder, name))
        if f"model.ckpt-{step}.index" in os.listdir(folder):
            return ray.train.Checkpoint.from_directory(folder)
    return None


@dataclasses.dataclass
class _Reporter:
    """Reports each new evaluation to Ray Train, which requires every worker to make each call."""

    is_chief: bool
    # Ray fails a run that reports a checkpoint from a node without the run's folder.
    reaches_storage: bool
    _reported: set[int] = dataclasses.field(default_factory=set)
    _next_poll: float = 0

    def _new_evaluations(self, model_dir: str, is_ending: bool) -> dict[int, dict[str, float]]:
        if storage.is_remote(model_dir) and not is_ending and time.monotonic() < self._next_poll:
            return {}
        self._next_poll = time.monotonic() + _REMOTE_POLL_SECS
        ledger, evaluations = _ledger(model_dir), {}
        for name in ledger.evaluation_names()[:1]:
            for step in sorted(set(ledger.evaluated_steps(name)) - self._reported):
                metrics = ledger.evaluation(step, name) or {}
                evaluations[step] = {
                    k: x.item() for k, x in metrics.items() if isinstance(x, np.number)
                }
        self._reported.update(evaluations)
        return evaluations

    def __call__(self, model_dir: str | None, is_ending: bool) -> None:
        source = model_dir if self.is_chief else None
        evaluations = self._new_evaluations(source, is_ending) if source else {}
        for step, metrics in broadcast_from_rank_zero(evaluations).items():
            if source and self.reaches_storage:
                with tempfile.TemporaryDirectory() as folder:
                    ray.train.report(metrics, _copied_checkpoint(source, step, folder))
            else:
                ray.train.report(metrics)


def _worker(work: Work, gatherer: Any, name: str) -> None:
    index = ray.train.get_context().get_world_rank()
    attempt = broadcast_from_rank_zero(uuid.uuid4().hex)
    rounds = itertools.count()

    def all_gather(value: Any) -> Any:
        key = f"{attempt}-{next(rounds)}"
        return ray.get(gatherer.gather.remote(key, index, value), timeout=_GATHER_SECS)

    on_round = _Reporter(index == 0, os.path.isdir(os.path.join(work.log_dir, name)))
    all_gather(run_slot(work, index, ray.util.get_node_ip_address(), all_gather, on_round))


def run(environment: dict[str, str], work: Work, on_tick: Callable[[], None]) -> list[Report]:
    roles = len(work.layout.roles)
    work = dataclasses.replace(work, environment=environment)
    # On the driver's node, so that it outlasts the loss of any worker's.
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=True
    )
    gatherer = ray.remote(num_cpus=0, scheduling_strategy=here)(_AllGather).remote(roles)
    name = f"ray-{uuid.uuid4().hex[:8]}"
    trainer = DataParallelTrainer(
        lambda: _worker(work, gatherer, name),
        scaling_config=ray.train.ScalingConfig(num_workers=roles),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=work.log_dir,
            failure_config=ray.train.FailureConfig(max_failures=work.max_restarts),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    )
    try:
        run_with_ticks(trainer.fit, on_tick, lambda: ray.kill(gatherer))
        return list(ray.get(gatherer.last.remote()))
    except ray.train.TrainingFailedError as error:
        raise EstrataError(f"The Ray Train run failed: {error}") from None
    finally:
        if ray.is_initialized():
            ray.kill(gatherer)
