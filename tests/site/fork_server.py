"""Imports the large libraries once, and forks a process for each program that a test starts.

python fork_server.py LISTENING_SOCKET_FD

Importing them takes most of the time of most programs. The server imports nothing of estrata's, so
each program still does that itself. It ends, with its forks, when its standard input closes.
"""

import contextlib
import gc
import importlib
import importlib.metadata
import marshal
import os
import runpy
import select
import signal
import socket
import sys

PRELOADED = (
    "tensorflow",
    "apache_beam",
    "matplotlib.figure",
    "pandas",
    "pyarrow.parquet",
    "pydantic.main",
    "rich.console",
    "scipy.stats",
    "typer",
)


def preload():
    environment = dict(os.environ)
    if not importlib.metadata.version("keras").startswith("2."):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Or each fork would have to load Keras 2.
    for name in PRELOADED:
        importlib.import_module(name)
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    gc.freeze()  # A collection would copy every page into the fork.
    # What the imports set, a program would have set for itself.
    return {name: os.environ[name] for name in os.environ.keys() - environment.keys()}


def serve(listener):
    """Returns only in a fork, with its request and its standard streams."""
    forks = {}  # By pidfd: the process id, and the client while it lives.
    while True:
        clients = {client: pid for pid, client in forks.values() if client}
        ready, _, _ = select.select([0, listener, *forks, *clients], [], [])
        if 0 in ready:
            for pid, _ in forks.values():
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        for pidfd, (pid, client) in list(forks.items()):
            if pidfd in ready:
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if client:
                    with client, contextlib.suppress(OSError):
                        client.send(b"%d" % code)
                del forks[pidfd]
                os.close(pidfd)
            elif client in ready:  # It sends nothing more, so it has been killed.
                os.kill(pid, signal.SIGKILL)
                client.close()
                forks[pidfd] = pid, None
        if listener not in ready:
            continue
        client, _ = listener.accept()
        message, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
        if not message:  # It was killed as it connected.
            client.close()
            continue
        if not (pid := os.fork()):
            for connection in (listener, client, *clients):
                connection.close()
            for pidfd in forks:
                os.close(pidfd)
            return marshal.loads(message), streams
        for stream in streams:
            os.close(stream)
        with contextlib.suppress(OSError):
            client.send(b"%d" % pid)
        forks[os.pidfd_open(pid)] = pid, client


def take_over(request, streams, set_by_imports):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    # The old object remembers whether its file could seek.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering="PYTHONUNBUFFERED" in os.environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    sys.modules["numpy"].random.seed()
    sys.orig_argv[1:] = request["words"]
    sys.path[:] = [request["folder"], *request["path"]]
    importlib.invalidate_caches()


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    # By path, since the program may be one that must not import estrata.
    program = os.path.join(os.path.dirname(__file__), "../../estrata/process/program.py")
    run = runpy.run_path(program)["run"]
    if 0 in select.select([0, listener], [], [])[0]:  # The tests started no program.
        return
    set_by_imports = preload()
    request, streams = serve(listener)
    take_over(request, streams, set_by_imports)
    run(request["words"])


if __name__ == "__main__":
    main()
