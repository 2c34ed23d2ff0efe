import os
import socket
import subprocess
import sys
import tempfile

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from estrata.process.environment import variables
from estrata.process.startup import collect_garbage_less
from tests import bucket as cloud_storage
from tests.site import fork_client
from tests.support import ROOT, estrata, public_job, trips, write_job

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (Or they wait behind every other test.)
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT / "tests/site"), *filter(None, [os.environ.get("PYTHONPATH")])]
)
collect_garbage_less()

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

_LABELS = {
    "regression": "fare",
    "outputs": ["fare", "minutes"],
    "binary": "tipped",
    "classes": "size",
}


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Roles and commands are forked from a process that has imported TensorFlow already."""
    with tempfile.TemporaryDirectory() as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(fork_client.socket_in(folder))
            listener.listen()
            script, descriptor = ROOT / "tests/site/fork_server.py", listener.fileno()
            server = subprocess.Popen(
                [sys.executable, script, str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        with server, variables({fork_client.FOLDER: folder}):
            yield


@pytest.fixture(autouse=True)
def _own_environment(request):
    """Dask leaves variables behind, after which no process could be forked."""
    is_fresh = request.node.get_closest_marker("fresh_python")
    with variables({fork_client.FOLDER: ""} if is_fresh else {}):
        yield


@pytest.fixture
def bucket(monkeypatch):
    """An empty gs://bucket, which this process and those it starts can reach."""
    if not cloud_storage.is_cut_off():
        pytest.skip("needs a network namespace with nothing but loopback")
    with cloud_storage.running() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture(scope="session")
def finished(tmp_path_factory, worker_id):
    """Gives the folder of a finished job by name, training each only once for all test workers.

    The folder holds job.yaml and run/. Tests that change a run must copy it first.
    """
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def folder_of(name):
        folder = base / f"finished-{name}"
        with FileLock(base / f"{name}.lock"):
            if not (folder / "output.txt").exists():
                if name in _LABELS:
                    evaluation = trips(1500, seed=1)
                    evaluation.loc[::50, "zone/área"] = "never seen"
                    job = write_job(
                        folder,
                        trips(3000),
                        _LABELS[name],
                        evaluation,
                        train={"epochs": 16},
                        eval={"slices": ["zone/área"]},
                    )
                else:
                    job = public_job(name, folder)
                # One network is sooner done; adult and penguins have the default ensemble.
                lone = ["--set=model.members=1"] if name in ("taxis", "chicago") else []
                # One job starts as a user's does, and so shows any noise that the imports make.
                with variables({fork_client.FOLDER: ""} if name == "regression" else {}):
                    done = estrata("run", job, "--job-dir", folder / "run", *lone)
                (folder / "output.txt").write_text(done.stdout + done.stderr)
        return folder

    return folder_of


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "bucket" in item.fixturenames:  # It needs the sandbox that CI gives the slow tests.
            item.add_marker(pytest.mark.slow)
    # The searches take longest, and would otherwise end the run alone.
    items.sort(key=lambda item: item.path.name != "test_search.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI runs the quick tests with no extra and no public data, so one that skips never runs."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("slow"):
        report.outcome, report.longrepr = "failed", f"Mark it slow. {report.longrepr[-1]}"
    return report
