"""A job folder on a small file system that really fills up."""

import contextlib
import os
import subprocess

import pytest

from tests.support import (
    ESTRATA,
    estrata,
    export_of,
    result_of,
    run,
    snapshot,
    trips,
    wait_for,
    write_job,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    if run(
        "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path / "disk", check=False
    ).returncode:
        pytest.skip("cannot mount a file system")
    yield tmp_path / "disk"
    run("umount", "--lazy", tmp_path / "disk")


def fill(disk, spare):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        for _ in range(64):
            filler.write(bytes(1 << 20))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - spare)


@pytest.mark.parametrize("stage", ["preparation", "checkpoint", "export"])
def test_a_full_disk_is_explained_and_the_same_command_then_finishes(tmp_path, disk, stage):
    job = write_job(
        tmp_path,
        trips(20_000),
        train={"max_steps": 4000, "checkpoint_steps": 500},
        model={"hidden_units": [256, 256]},
    )
    arguments = ["run", job, "--job-dir", disk / "run"]
    job_dir = disk / "run"
    if stage == "export":
        estrata(*arguments)
        run("rm", "-r", job_dir / "export")
    if stage != "checkpoint":
        fill(disk, 200_000)
    with subprocess.Popen([*ESTRATA, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            if stage == "checkpoint":
                wait_for((job_dir / "checkpoint").exists, "a checkpoint")
                fill(disk, 0)
            before = snapshot(job_dir / "prepared") if stage != "preparation" else {}
            _, message = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, len(message.splitlines())) == (1, 1), message
    assert "No space left on device" in message
    assert not list(job_dir.glob("export/final/*"))
    (disk / "filler").unlink()
    estrata(*arguments)
    assert result_of(job_dir)["global_step"] == 4000
    assert list(job_dir.glob("export/final/*")) == [export_of(job_dir)]
    assert before.items() <= snapshot(job_dir / "prepared").items()
