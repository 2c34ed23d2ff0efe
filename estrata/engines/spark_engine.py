"""Runs the roles as the tasks of one Spark barrier stage."""

import contextlib
import math
import os
import shutil
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

from estrata.engines.slots import Report, run_slot, run_with_ticks, too_few_slots
from estrata.engines.work import Work
from estrata.errors import EstrataError

_EXECUTORS_SECS = 30
_GROWTH_SECS = 600
_DYNAMIC = "spark.dynamicAllocation.enabled"


def _slots(context: Any) -> int:
    # Spark has no public call for this. Left alone, it retries an oversized stage for minutes.
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def _is_local(context: Any) -> bool:
    return bool(context.master.partition("[")[0] == "local")


def _is_dynamic(context: Any) -> bool:
    return not _is_local(context) and context.getConf().get(_DYNAMIC, "").strip().lower() == "true"


def _max_slots(context: Any) -> int:
    """The most slots that the settings allow dynamic allocation to reach."""
    setting = context.getConf().get
    executors = int(setting("spark.dynamicAllocation.maxExecutors", str(sys.maxsize)))
    cores = int(setting("spark.executor.cores", str(sys.maxsize)))
    return executors * int(cores // float(setting("spark.task.cpus", "1")))


def _await_slots(context: Any, roles: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _slots(context) < roles:
        if time.monotonic() >= deadline:
            raise too_few_slots("Spark", roles, _slots(context))
        time.sleep(0.5)


@contextlib.contextmanager
def _allowing_barrier_stage(context: Any, roles: int) -> Iterator[None]:
    """Lets a barrier stage be submitted under dynamic allocation.

    Spark refuses one, because it needs the slots before it accepts the stage, but adds executors
    only for accepted tasks. So a job of idle tasks requests the executors and holds them.
    """
    group = f"estrata-{uuid.uuid4().hex}"
    ratio = float(context.getConf().get("spark.dynamicAllocation.executorAllocationRatio", "1"))
    tasks = math.ceil(roles / ratio)

    def hold() -> None:
        context.setJobGroup(group, "estrata: waiting for executors", interruptOnCancel=True)
        with contextlib.suppress(Exception):  # It ends by being cancelled.
            context.parallelize(range(tasks), tasks).foreach(lambda _: time.sleep(_GROWTH_SECS))

    holding = threading.Thread(target=hold, daemon=True)
    holding.start()
    # The scheduler checks this setting at submission. The allocator read it only at start-up.
    settings = context._jsc.sc().conf()
    try:
        _await_slots(context, roles, _GROWTH_SECS)
        settings.set(_DYNAMIC, "false")
        yield
    finally:
        settings.set(_DYNAMIC, "true")
        while holding.is_alive():  # A job that is not yet submitted cannot be cancelled.
            context.cancelJobGroup(group)
            holding.join(0.5)


def _start(address: str | None, roles: int) -> Any:
    if not shutil.which("java") and not os.environ.get("JAVA_HOME"):
        raise EstrataError("Spark needs Java 17 or later, and none was found.")
    builder = SparkSession.builder.appName("estrata")
    builder = builder.config("spark.ui.showConsoleProgress", "false")
    if address is None and "PYSPARK_GATEWAY_PORT" in os.environ:  # Under spark-submit.
        return builder.getOrCreate()
    address = address or f"local[{roles}]"
    if address.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        builder = builder.config("spark.driver.host", "127.0.0.1")
        builder = builder.config("spark.ui.enabled", "false")
    return builder.config("spark.log.level", "ERROR").master(address).getOrCreate()


@contextlib.contextmanager
def connected(address: str | None, roles: int) -> Iterator[Any]:
    existing = SparkSession.getActiveSession()
    session = existing or _start(address, roles)
    try:
        context = session.sparkContext
        if existing and address not in (None, context.master):
            raise EstrataError(
                f"This process already has a Spark session on {context.master}, not {address}."
            )
        if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            # Spark would start the python3 on the PATH, which need not be the one that has estrata.
            context.pythonExec = sys.executable
        if not _is_dynamic(context):
            # The executors of a new application take a moment to register.
            _await_slots(context, roles, 0 if existing or _is_local(context) else _EXECUTORS_SECS)
        elif _max_slots(context) < roles:
            raise too_few_slots("Spark", roles, _max_slots(context))
        yield context
    finally:
        if not existing:
            session.stop()


def _task(work: Work) -> Iterator[Report]:
    task = BarrierTaskContext.get()
    host = socket.gethostbyname(task.getTaskInfos()[task.partitionId()].address.rpartition(":")[0])
    if gpus := task.resources().get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses)
    yield run_slot(work, task.partitionId(), host, task.allGather)


def run(context: Any, work: Work, on_tick: Callable[[], None]) -> list[Report]:
    roles = len(work.layout.roles)
    group = f"estrata-{uuid.uuid4().hex}"

    def collect() -> list[Report]:
        context.setJobGroup(group, "estrata", interruptOnCancel=True)
        try:
            stage = context.parallelize(range(roles), roles).barrier()
            return list(stage.mapPartitions(lambda _: _task(work)).collect())
        except Exception as error:  # Py4J wraps whatever went wrong in a Java stack trace.
            nonempty = filter(str.strip, str(error).splitlines())
            lines = [line for line in nonempty if not line.startswith("\tat ")]
            raise EstrataError("The Spark stage failed:\n" + "\n".join(lines[:40])) from None

    def tick() -> None:
        if context.statusTracker().getJobIdsForGroup(group):
            until_submitted.close()
        on_tick()

    with contextlib.ExitStack() as until_submitted:
        if _is_dynamic(context):
            until_submitted.enter_context(_allowing_barrier_stage(context, roles))
        return run_with_ticks(collect, tick, lambda: context.cancelJobGroup(group))
