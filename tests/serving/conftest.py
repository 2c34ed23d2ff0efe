import contextlib
import io
import logging
import subprocess
import types

import pytest

from estrata.engines import Engine
from serving import check
from trainer import task
from trainer.job import load_job


def _launch(engine, work, listener):
    listener.on_start()
    command = work.command
    job, job_dir = (command[command.index(flag) + 1] for flag in ("--job", "--job-dir"))
    logger = logging.getLogger("tensorflow")
    level, propagates = logger.level, logger.propagate
    try:
        task.train(load_job(job), job_dir)
    finally:
        logger.setLevel(level)
        logger.propagate = propagates


def _check(command, **_):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            check._main(*command[3:])
        except SystemExit as stop:
            return subprocess.CompletedProcess(command, 1, printed.getvalue(), stop.code)
    return subprocess.CompletedProcess(command, 0, printed.getvalue(), "")


@pytest.fixture
def in_process(monkeypatch):
    """Runs a job's roles and push's clean process here, which spares their imports."""
    monkeypatch.setattr(Engine, "launch", _launch)
    stand_in = types.SimpleNamespace(run=_check, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr(check, "subprocess", stand_in)
