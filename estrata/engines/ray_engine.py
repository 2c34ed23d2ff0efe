"""Roles as the workers of one Ray Train run."""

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
from estrata.engines.slots import Report, play_slot, ticking, too_few_slots
from estrata.engines.work import Work
from estrata.errors import EstrataError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.process.environment import variables

_GATHER_SECS = 900
_REMOTE_LOOK_SECS = 10
_ledger = functools.cache(Ledger)  # It remembers which records it has read.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Board:
    """Where slots meet: Ray Train has a barrier and a broadcast, but no all-gather."""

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
    """Starts Ray on loopback, with no usage statistics and no request to a cloud's metadata."""
    with tempfile.TemporaryDirectory(prefix="estrata-ray-") as home:
        # Ray asks every cloud which one it is on, even with statistics off, unless this file says.
        bootstrap = os.path.join(home, "ray_bootstrap_config.yaml")
        storage.write_bytes(bootstrap, b"provider: {type: local}\n")
        with variables(_LOCAL | {"HOME": home}):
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
    """Yields the environment that roles need on top of Ray's."""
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
    """None if the chief has since dropped it for a newer one."""
    with contextlib.suppress(FileNotFoundError):
        for name in storage.list_folder(model_dir):
            if name.startswith(f"model.ckpt-{step}."):
                storage.copy(os.path.join(model_dir, name), os.path.join(folder, name))
        if f"model.ckpt-{step}.index" in os.listdir(folder):
            return ray.train.Checkpoint.from_directory(folder)
    return None


@dataclasses.dataclass
class _Reporter:
    """Tells Ray of each new evaluation. Every worker must make each call."""

    is_chief: bool
    # Ray fails a run that reports a checkpoint from a node without the run's folder.
    reaches_storage: bool
    _reported: set[int] = dataclasses.field(default_factory=set)
    _next_look: float = 0

    def _news(self, model_dir: str, is_ending: bool) -> dict[int, dict[str, float]]:
        if storage.is_remote(model_dir) and not is_ending and time.monotonic() < self._next_look:
            return {}
        self._next_look = time.monotonic() + _REMOTE_LOOK_SECS
        ledger, news = _ledger(model_dir), {}
        for name in ledger.evaluation_names()[:1]:
            for step in sorted(set(ledger.evaluated_steps(name)) - self._reported):
                metrics = ledger.evaluation(step, name) or {}
                news[step] = {k: x.item() for k, x in metrics.items() if isinstance(x, np.number)}
        self._reported.update(news)
        return news

    def __call__(self, model_dir: str | None, is_ending: bool) -> None:
        news = self._news(model_dir, is_ending) if model_dir and self.is_chief else {}
        for step, metrics in broadcast_from_rank_zero(news).items():
            if model_dir and self.is_chief and self.reaches_storage:
                with tempfile.TemporaryDirectory() as folder:
                    ray.train.report(metrics, _copied_checkpoint(model_dir, step, folder))
            else:
                ray.train.report(metrics)


def _worker(work: Work, board: Any, name: str) -> None:
    index = ray.train.get_context().get_world_rank()
    attempt = broadcast_from_rank_zero(uuid.uuid4().hex)
    rounds = itertools.count()

    def all_gather(value: Any) -> Any:
        key = f"{attempt}-{next(rounds)}"
        return ray.get(board.gather.remote(key, index, value), timeout=_GATHER_SECS)

    on_round = _Reporter(index == 0, os.path.isdir(os.path.join(work.log_dir, name)))
    all_gather(play_slot(work, index, ray.util.get_node_ip_address(), all_gather, on_round))


def run(environment: dict[str, str], work: Work, on_tick: Callable[[], None]) -> list[Report]:
    roles = len(work.layout.roles)
    work = dataclasses.replace(work, environment=environment)
    # On the driver's node, so that it outlasts the loss of any worker's.
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=True
    )
    board = ray.remote(num_cpus=0, scheduling_strategy=here)(_Board).remote(roles)
    name = f"ray-{uuid.uuid4().hex[:8]}"
    trainer = DataParallelTrainer(
        lambda: _worker(work, board, name),
        scaling_config=ray.train.ScalingConfig(num_workers=roles),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=work.log_dir,
            failure_config=ray.train.FailureConfig(max_failures=work.max_restarts),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    )
    try:
        ticking(trainer.fit, on_tick, lambda: ray.kill(board))
        return list(ray.get(board.last.remote()))
    except ray.train.TrainingFailedError as error:
        raise EstrataError(f"The Ray Train run failed: {error}") from None
    finally:
        if ray.is_initialized():
            ray.kill(board)
