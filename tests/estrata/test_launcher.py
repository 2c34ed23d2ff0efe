"""`estrata launch`, with small scripts where TensorFlow is beside the point."""

import signal
import subprocess
import sys

import pytest

from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.supervisor import RoleFailedError
from estrata.engines.work import Listener, Work
from tests import chaos
from tests.clusters import Roles
from tests.support import ESTRATA, estrata, logged, processes_using, wait_for

PREAMBLE = "import estrata, os, subprocess, sys, time; role = str(estrata.current_role())\n"


def launch_arguments(folder, script, *options):
    return [
        "launch",
        *options,
        "--log-dir",
        folder,
        "--",
        sys.executable,
        "-c",
        PREAMBLE + script,
        folder,
    ]


def test_each_role_gets_loopback_addresses_a_log_and_its_arguments_as_written(tmp_path):
    script = "print(role, os.environ['TF_CONFIG'].count('127.0.0.1:'), sys.argv[2])"
    done = estrata(
        *launch_arguments(tmp_path, script, "--workers", 2, "--ps", 1, "--no-evaluator"),
        "$(id); 'x'",
    )
    logs = {path.stem: logged(path) for path in tmp_path.iterdir()}
    assert logs == {
        role: f"{role} 4 $(id); 'x'\n" for role in ("chief", "worker-0", "worker-1", "ps-0")
    }
    assert logs["chief"] in done.stdout


def test_an_error_in_user_code_stops_the_job_and_shows_that_roles_traceback(tmp_path):
    done = estrata(
        *launch_arguments(tmp_path, "1 / (role != 'worker-0'); time.sleep(100)", "--workers", 1),
        check=False,
    )
    assert done.returncode == 1
    assert "worker-0 exited with 1" in done.stderr
    assert done.stderr.strip().endswith("ZeroDivisionError: division by zero")
    assert not processes_using(tmp_path)


def failure_of(folder, script, layout=Layout(evaluator=False)):
    with pytest.raises(RoleFailedError) as caught:
        Engine().launch(Work([sys.executable, "-c", script], layout, str(folder)), Listener())
    return caught.value


@pytest.mark.parametrize("code", [-1, 128, 200])
def test_a_high_exit_code_is_an_error_and_is_not_restarted(tmp_path, code):
    failure = failure_of(tmp_path, f"import sys; print('up'); sys.exit({code})")
    assert (failure.what, failure.output) == (f"exited with {code % 256}", "up")
    assert logged(tmp_path / "chief.log") == "up\n"


def test_the_cause_is_known_by_its_report_whatever_the_logs_say(tmp_path):
    script = """
from estrata import errors
from estrata.lifecycle.coordination import reports
if role == "chief":
    reports.report_failure(errors.PeerFailedError())
else:
    time.sleep(0.5)
    print("ps-0 failed with this")
    reports.report_failure(ValueError(), "The cause.")
sys.exit(1)
"""
    failure = failure_of(tmp_path, PREAMBLE + script, Layout(1, evaluator=False))
    assert (failure.role, failure.explanation) == ("worker-0", "The cause.")


def test_a_file_with_a_logs_name_is_left_alone(tmp_path):
    (tmp_path / "chief.log").write_text("mine")
    for _ in range(2):
        assert failure_of(tmp_path, "exit('why')").output == "why"
    assert logged(tmp_path / "chief.2.log") == "why\n" * 2
    assert (tmp_path / "chief.log").read_text() == "mine"


def test_restarts_are_bounded(tmp_path):
    done = estrata(
        *launch_arguments(
            tmp_path, "print('up'); os.kill(os.getpid(), 9)", "--no-evaluator", "--max-restarts", 2
        ),
        check=False,
    )
    assert "chief was ended by signal 9, with no restart left" in done.stderr
    assert logged(tmp_path / "chief.log") == "up\n" * 3


@pytest.mark.parametrize(("ending", "is_lost"), [("sys.exit(143)", False), ("os.abort()", True)])
def test_a_stop_says_if_the_chief_crashed_before_it_could_save(tmp_path, ending, is_lost):
    script = (
        f"import signal; signal.signal(signal.SIGTERM, lambda *_: {ending}); "
        "os.kill(os.getppid(), signal.SIGTERM); time.sleep(100)"
    )
    done = estrata(
        *launch_arguments(tmp_path, "time.sleep(1); " + script, "--no-evaluator"),
        check=False,
        cwd=tmp_path,
    )
    assert (done.returncode, "could not save" in done.stdout) == (143, is_lost)


def test_no_child_or_grandchild_survives_a_killed_launcher(tmp_path):
    script = (
        "subprocess.run([sys.executable, '-c', 'import time; print(1, flush=True); "
        "time.sleep(100)', sys.argv[1]])"
    )
    with subprocess.Popen(
        [*ESTRATA, *launch_arguments(tmp_path, script, "--workers", "1")]
    ) as launcher:
        wait_for(
            lambda: sum(bool(logged(log)) for log in tmp_path.iterdir()) == 3,
            "three grandchildren",
        )
        launcher.kill()
    wait_for(lambda: not processes_using(tmp_path), "every process to end", 10)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [["--ps", "1"], []], ids=["ps", "all_reduce"])
def test_sigterm_saves_every_step_taken(tmp_path, mode):
    job = Roles(tmp_path, max_steps=10**9)
    command = [
        *ESTRATA,
        "launch",
        "--workers",
        "1",
        *mode,
        "--no-evaluator",
        "--log-dir",
        tmp_path,
        "--",
        *job.command(),
    ]
    with job, subprocess.Popen(command) as launcher:
        try:
            job.await_note("step", "worker-0", 10)
            launcher.send_signal(signal.SIGTERM)
            assert launcher.wait(60) == 143
        finally:
            launcher.kill()
    assert job.variable("global_step") == len(job.notes("step", "*" if mode else "chief"))
    assert not job.exports()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 5, 8, 9])
def test_chaos(tmp_path, seed):
    assert "killed" in chaos.survive(tmp_path, seed)
