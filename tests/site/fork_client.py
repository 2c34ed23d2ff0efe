"""Hands this process's program to the fork server, and stands in for it until it ends.

The program gets this process's arguments, folder, environment, standard streams and signals, and
this process gets its exit status. If either is killed, so is the other.
"""

import contextlib
import hashlib
import marshal
import os
import resource
import signal
import socket
import sys

FOLDER = "ESTRATA_TEST_FORK_SERVER"
# Python and the libraries read these as they load, which in the fork server they have done.
_READ_ON_IMPORT = (
    "LC_ALL",
    "PYTHONHASHSEED",
    "PYTHONIOENCODING",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_USE_LEGACY_KERAS",
)
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def socket_in(folder):
    """Named by what a fork cannot take over, so that only a process that shares it finds it."""
    surroundings = [
        sys.executable,
        sorted(os.sched_getaffinity(0)),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid")),
        *map(os.environ.get, _READ_ON_IMPORT),
    ]
    return os.path.join(folder, hashlib.sha256(repr(surroundings).encode()).hexdigest()[:16])


def _would_import_tensorflow(words):
    if words[:2] == ["-m", "estrata"]:
        words = words[3:] if words[2:3] == ["--tf1"] else words[2:]
    if words[:1] == ["-c"]:
        return "from trainer.task import main" in words[1] or "tensorflow as tf" in words[1]
    if words[:1] == ["-m"]:
        return words[1:2] in (["trainer.task"], ["serving.check"])
    with contextlib.suppress(IndexError, OSError, ValueError), open(words[0]) as script:
        return "\nimport tensorflow as tf" in script.read()
    return False


def hand_over():
    """Returns only if the program must start afresh."""
    words = sys.orig_argv[1:]
    if words[:2] == ["-X", "fork"]:
        words = words[2:]
    elif not _would_import_tensorflow(words):
        return
    if not os.path.exists(address := socket_in(os.environ[FOLDER])):
        return
    request = {
        "words": words,
        "folder": os.getcwd(),
        "path": sys.path,
        "environment": dict(os.environ),
        "ignored": [int(n) for n in _FORWARDED if signal.getsignal(n) == signal.SIG_IGN],
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
        pid = int(server.recv(32))

        def forward(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in _FORWARDED:
            signal.signal(number, forward)
        code = int(server.recv(32))
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
