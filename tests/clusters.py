"""Starts the roles of `scenario.py` one by one, as a platform would, with no launcher to help."""

import collections
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from estrata.engines.layout import reserved_port
from tests.support import wait_for

SCENARIO = Path(__file__).parent / "scripts/scenario.py"
PS_ROLES = ("chief", "worker-0", "ps-0")
RING_ROLES = ("chief", "worker-0")
EAGER_EVALUATION = {"start_delay_secs": 0, "throttle_secs": 0}


class Roles(contextlib.ExitStack):
    def __init__(
        self, folder, roles=("chief",), environment=None, scheme="", bucket=None, **options
    ):
        """With a `bucket`, `model_dir` is a copy of the model folder that is made at the end."""
        super().__init__()
        self.folder = folder
        self.model_dir = folder / "model"
        self.roles = roles
        self.options = options | {"notes": str(folder / "notes")}
        self.environment = environment or {}
        self.bucket = bucket
        self.model_uri = f"{bucket.url}/{folder.name}" if bucket else f"{scheme}{self.model_dir}"
        self.processes = {}
        self.cluster = {}
        for role in roles:
            if role != "evaluator":
                self.cluster.setdefault(role.split("-")[0], []).append(
                    f"localhost:{self.enter_context(reserved_port())}"
                )

    def variables(self, role):
        """As Vertex AI writes them: the cluster does not list the evaluator."""
        kind, _, index = role.partition("-")
        config = {"cluster": self.cluster, "task": {"type": kind, "index": int(index or 0)}}
        return {"TF_CONFIG": json.dumps(config)} if len(self.roles) > 1 else {}

    def command(self):
        return [
            sys.executable,
            *(["-m", "estrata"] if self.options.get("calls") else []),
            str(SCENARIO),
            self.model_uri,
            json.dumps(self.options),
        ]

    def start(self, *roles, prefix=()):
        for role in roles or self.roles:
            with open(self.folder / f"{role}.log", "a") as log:
                environment = os.environ | self.environment | self.variables(role)
                if self.bucket:  # So that the bucket's log tells the roles apart.
                    environment["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = role
                process = subprocess.Popen(
                    [*prefix, *self.command()], env=environment, stdout=log, stderr=log
                )
            self.callback(process.wait)
            self.callback(process.kill)
            self.processes[role] = process
        return self

    def kill(self, role):
        self.processes[role].kill()
        self.processes[role].wait()

    def log(self, role):
        return (self.folder / f"{role}.log").read_text()

    def exit_code(self, role):
        return self.processes[role].wait(150)

    def finish(self):
        """Every role exits 0, and there is one final export, which is of the last checkpoint."""
        for role in self.processes:
            assert self.exit_code(role) == 0, self.log(role)[-4000:]
        self.check_final_export()
        return self

    def check_final_export(self):
        if self.bucket:
            self.bucket.download(self.model_uri, self.model_dir)
        (export,) = self.exports()
        exported = tf.train.load_checkpoint(str(export / "variables/variables"))
        assert exported.get_tensor("global_step") == self.variable("global_step")
        assert (exported.get_tensor("first") == self.variable("first")).all()
        assert not [path for path in self.model_dir.rglob("*") if "temp" in path.name]

    def exports(self, name="final"):
        return sorted((self.model_dir / "export" / name).glob("*"))

    def variable(self, name):
        path = tf.train.get_checkpoint_state(str(self.model_dir)).model_checkpoint_path
        return tf.train.load_variable(str(self.model_dir / os.path.basename(path)), name)

    def true_loss(self, rows):
        """Of the last checkpoint, on the evaluation rows, in NumPy."""
        ids = np.arange(rows)
        x = np.sin(ids.astype("f4") * np.float32(12.9898)).astype("f8") * 3
        first, last, table = map(self.variable, ("first", "last", "table"))
        prediction = np.tanh(x[:, None] @ first + table[ids % 50]) @ last
        return np.mean((prediction[:, 0] - np.sin(x)) ** 2)

    def notes(self, event, role="*"):
        lines = [
            line
            for file in self.folder.glob(f"notes/{role}.jsonl")
            for line in file.read_text().split("\n")[:-1]
        ]
        return sorted(
            (note for note in map(json.loads, lines) if note["event"] == event),
            key=lambda note: note["time"],
        )

    def steps_of(self, event, role="*"):
        return [note["step"] for note in self.notes(event, role)]

    def rows_evaluated(self):
        """By step, over all roles, of the evaluations and shares that were finished."""
        rows = collections.Counter()
        for note in self.notes("evaluated"):
            rows[note["step"]] += note["rows"]
        return rows

    def rows_read(self, role):
        return [row for note in self.notes("step", role) for row in note["ids"]]

    def await_note(self, event, role="*", count=1):
        return wait_for(lambda: self.notes(event, role)[count - 1 :], f"{role} to note {event}")[0]
