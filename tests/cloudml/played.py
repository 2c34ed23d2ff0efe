"""Plays Vertex AI's training service: runs a job's specification, by the documented rules."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
import venv

import psutil

from estrata.engines.layout import reserved_port

_ROLES = ("chief", "worker", "ps", "evaluator")
_TRANSIENT = (6, 134, 11, 139)
_MAX_RESTARTS = 5
# A container: the replica is process 1, sees no other replica's processes, and takes its own along.
_CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Replicas share one disk here, so the first to ask for a package installs it for all.
_PIP = """#!/bin/sh
exec 9>"$0.lock" && flock 9
done="$0.$(echo "$@" | cksum | tr ' ' -)"
[ -e "$done" ] || { python -m pip "$@" && touch "$done"; }
"""


def _image(folder):
    """Has this environment's libraries, but not its estrata, which replicas have to install."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "bin/pip").write_text(_PIP)
    (folder / "bin/pip").chmod(0o755)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_CACHE_DIR": "1"}
    paths = os.environ["PYTHONPATH"].split(os.pathsep)[:1]  # Only the tests' own start-up file.
    return offline | {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONPATH": paths[0]}


class PlayedJob(contextlib.ExitStack):
    def __init__(self, spec, bucket, folder, trial=None, parameters=()):
        super().__init__()
        self.folder, self.trial, self.parameters = folder, trial, parameters
        self.base = spec["baseOutputDirectory"]["outputUriPrefix"] + (f"/{trial}" if trial else "")
        self.restarts_together = spec["scheduling"].get("restartJobOnWorkerRestart")
        pools = zip(_ROLES, spec["workerPoolSpecs"], strict=False)
        self.containers = {role: pool["containerSpec"] for role, pool in pools if pool}
        self.addresses = {
            role: [f"127.0.0.1:{self.enter_context(reserved_port())}"] for role in self.containers
        }
        bucket.download("runs", folder / "gcs/bucket/runs")
        self.image = os.environ | _image(folder / "image")
        self.running, self.exits = {}, []
        self.callback(self._stop_all)
        for role in reversed(self.containers):
            self._start(role)

    def _variables(self, role):
        task = {"index": 0} | ({"trial": self.trial} if self.trial else {})
        pools = {f"workerpool{_ROLES.index(r)}": each for r, each in self.addresses.items()}
        pool = f"workerpool{_ROLES.index(role)}"
        variables = {
            "CLUSTER_SPEC": json.dumps({"cluster": pools, "task": task | {"type": pool}}),
            "AIP_MODEL_DIR": f"{self.base}/model/",
            "AIP_CHECKPOINT_DIR": f"{self.base}/checkpoints/",
            "AIP_TENSORBOARD_LOG_DIR": f"{self.base}/logs/",
            "CLOUD_ML_HP_METRIC_FILE": str(self.folder / role / "output.metrics"),
        }
        if len(self.addresses) > 1:
            listed = {r: each for r, each in self.addresses.items() if r != "evaluator"}
            config = {"cluster": listed, "task": task | {"type": role}, "environment": "cloud"}
            variables["TF_CONFIG"] = json.dumps(config)
        return variables | ({"CLOUD_ML_TRIAL_ID": self.trial} if self.trial else {})

    def _start(self, role):
        container = self.containers[role]
        words = [*container["command"], *container["args"], *self.parameters]
        command = [re.sub("^/gcs/", f"{self.folder}/gcs/", word) for word in words]
        given = {variable["name"]: variable["value"] for variable in container.get("env", [])}
        (self.folder / role).mkdir(exist_ok=True)
        with open(self.folder / role / "log", "a") as log:
            self.running[role] = subprocess.Popen(
                [*_CONTAINER, *command],
                env=self.image | given | self._variables(role),
                cwd=self.folder / role,
                stdout=log,
                stderr=log,
            )

    def _stop_all(self):
        for process in self.running.values():
            process.kill()
            process.wait(30)

    def _restart(self, role):
        roles = [role]
        if self.restarts_together:
            self._stop_all()
            roles = self.containers
        for each in roles:
            self._start(each)

    def log(self, role):
        return (self.folder / role / "log").read_text()

    def _has_succeeded(self):
        for role, process in list(self.running.items()):
            if (code := process.poll()) is None:
                continue
            self.exits.append((role, code))
            del self.running[role]
            if code == 0 and role == "chief":
                self._stop_all()
                return True
            if code:
                is_retried = code in _TRANSIENT and self.exits.count((role, code)) <= _MAX_RESTARTS
                assert is_retried, f"{role} exited with {code}:\n{self.log(role)[-3000:]}"
                self._restart(role)
        return False

    def run(self, until=lambda: False, seconds=280):
        """Returns True when the job has succeeded, or False when `until` holds first."""
        deadline = time.monotonic() + seconds
        while not until():
            if self._has_succeeded():
                return True
            assert time.monotonic() < deadline, self.log("chief")[-3000:]
            time.sleep(0.05)
        return False

    def preempt(self, role, with_notice):
        """Whether a replica gets SIGTERM is not documented. If so, its exit code decides."""
        if with_notice:
            (first,) = psutil.Process(self.running[role].pid).children()
            first.send_signal(signal.SIGTERM)
        else:
            self.running[role].kill()
            self.running[role].wait(30)
            self._restart(role)

    def reports(self):
        lines = (self.folder / "chief/output.metrics").read_text().splitlines()
        return list(map(json.loads, lines))

    def python(self, *arguments):
        """Runs in the image, with whatever the replicas have installed."""
        command = [self.folder / "image/bin" / os.path.basename(sys.executable), *arguments]
        return subprocess.check_output(
            command, env=self.image, cwd=self.folder / "chief", text=True, timeout=120
        )
