"""Ring all-reduce and all-gather of NumPy arrays, over TCP.

TensorFlow's collective ops are not used. One costs more than a small model's whole step, and needs
the same shape from every trainer, which sparse gradients do not have.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import queue
import socket
import threading
import time
from collections.abc import Sequence

import numpy as np

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import Cluster, split_address
from estrata.lifecycle.training.server import is_loopback

Arrays = Sequence[np.ndarray]

_NAME_BYTES = 64
# Below this size latency dominates a sum's time, and above it bandwidth does.
_LARGE_BYTES = 1 << 17


class BrokenRingError(Exception):
    """A neighbour has gone, or has been silent for too long."""


class _Acceptor:
    """Accepts connections, and queues each under the name that it sends first."""

    def __init__(self, host: str, port: int) -> None:
        if is_loopback(host):
            host = "127.0.0.1" if host == "localhost" else host.removeprefix("::ffff:")
        else:  # The host may name a service, whose address is not this machine's.
            host = "::" if socket.has_dualstack_ipv6() else ""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server(
            (host, port), family=family, dualstack_ipv6=host == "::"
        )
        self.port: int = self._socket.getsockname()[1]
        self._arrived: dict[bytes, queue.SimpleQueue[socket.socket]] = {}
        threading.Thread(target=self._accept, name="estrata-ring", daemon=True).start()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = self._socket.accept()
                threading.Thread(target=self._enqueue, args=[connection], daemon=True).start()

    def _enqueue(self, connection: socket.socket) -> None:
        name = b""
        with contextlib.suppress(OSError):
            name = connection.recv(_NAME_BYTES, socket.MSG_WAITALL)
        if len(name) == _NAME_BYTES:
            self._arrived.setdefault(name, queue.SimpleQueue()).put(connection)
        else:  # Only a check that the port is open.
            connection.close()

    def take(self, name: bytes, timeout: float) -> socket.socket:
        try:
            return self._arrived.setdefault(name, queue.SimpleQueue()).get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("the trainer before this one never connected") from None


# By host and port. Each is open for as long as the process lives, so a later call finds it again.
_listeners: dict[tuple[str, int], _Acceptor] = {}


def listen(cluster: Cluster, is_port_taken: bool) -> int:
    """Listens on the role's port, or any free one if a strategy took that. Returns the port."""
    address = cluster.address(cluster.role)
    host, port = split_address(address)
    if (host, port) not in _listeners:
        try:
            listener = _Acceptor(host, 0 if is_port_taken else port)
        except OSError as error:
            raise ClusterError(
                f"{cluster.role} could not listen on {address}; is the port taken? {error}"
            ) from None
        _listeners[host, port] = _listeners[host, listener.port] = listener
    return _listeners[host, port].port


class Ring:
    """One trainer's position in the ring. All must create the same links, in the same order."""

    def __init__(
        self, name: str, addresses: Sequence[tuple[str, int]], index: int, timeout: float
    ) -> None:
        self.size, self.index = len(addresses), index
        self._name, self._next = name, addresses[(index + 1) % self.size]
        self._listener, self._timeout = _listeners[addresses[index]], timeout
        self._numbers = itertools.count()
        self.opened = contextlib.ExitStack()
        self.is_broken = False

    def link(self) -> "Link":
        return Link(self, next(self._numbers))

    def connect(self, number: int) -> tuple[socket.socket, socket.socket]:
        """Opens a link's connections: to the next trainer, and from the previous one."""
        name = f"{self._name}/{number}".encode().ljust(_NAME_BYTES)
        outgoing = self.opened.enter_context(self._connect_to_next())
        outgoing.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outgoing.sendall(name)
        incoming = self.opened.enter_context(self._listener.take(name, self._timeout))
        incoming.settimeout(self._timeout)
        return outgoing, incoming

    def _connect_to_next(self) -> socket.socket:
        # A platform may publish a host's name some time after the host has started.
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return socket.create_connection(self._next, self._timeout)
            time.sleep(0.2)
        raise TimeoutError(f"nothing answers on {self._next}")


class Link:
    """A channel for one series of exchanges, with its own connections so that series cannot mix."""

    def __init__(self, ring: Ring, number: int) -> None:
        self._ring, self._number = ring, number
        self._outgoing: socket.socket | None = None

    def _receive(self, size: int) -> np.ndarray:
        received = np.empty(size, np.uint8)
        if self._incoming.readinto(received.data) != size:
            raise ConnectionError("the trainer before this one hung up")
        return received

    def _send_and_receive(self, arrays: Arrays) -> list[np.ndarray]:
        ring = self._ring
        if self._outgoing is None:
            self._outgoing, incoming = ring.connect(self._number)
            self._incoming = ring.opened.enter_context(incoming.makefile("rb"))
            self._sender = ring.opened.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        sizes = np.array([array.nbytes for array in arrays], np.int64)
        message = memoryview(b"".join([sizes.data, *(array.data for array in arrays)]))
        unsent = message[self._outgoing.send(message) :]
        # All trainers send at once, so a blocking send before the read would deadlock.
        sending = self._sender.submit(self._outgoing.sendall, unsent) if unsent else None
        ends = list(itertools.accumulate(self._receive(sizes.nbytes).view(np.int64).tolist()))
        body = self._receive(ends[-1])
        if sending:
            sending.result()
        spans = zip(itertools.pairwise([0, *ends]), arrays, strict=True)
        return [body[start:end].view(array.dtype) for (start, end), array in spans]

    def _pass_on(self, arrays: Arrays) -> list[np.ndarray]:
        """Sends flat arrays to the next trainer, and returns those of the one before."""
        try:
            return self._send_and_receive(arrays)
        except OSError as error:
            self._ring.is_broken = True
            raise BrokenRingError(str(error)) from error

    def gather(self, arrays: Arrays) -> list[Arrays]:
        """Returns every trainer's flattened version of each array, in order. Sizes may differ."""
        by_trainer = collections.deque([[array.ravel() for array in arrays]])
        while arrays and len(by_trainer) < self._ring.size:
            by_trainer.appendleft(self._pass_on(by_trainer[0]))
        by_trainer.rotate(self._ring.index + 1)
        return list(zip(*by_trainer, strict=True))

    def _sum_in_pieces(self, arrays: Arrays) -> list[np.ndarray]:
        """Each trainer sums one piece of each array, and then the pieces are gathered."""
        size, index = self._ring.size, self._ring.index
        pieces = [np.array_split(array.ravel(), size) for array in arrays]
        partial = [split[index - 1] for split in pieces]
        for hop in range(2, size + 1):
            received = self._pass_on(partial)
            partial = [x + split[index - hop] for x, split in zip(received, pieces, strict=True)]
        return [np.concatenate(summed) for summed in self.gather(partial)]

    def combine(self, summed: Arrays, joined: Arrays) -> tuple[Arrays, Arrays]:
        """Sums some arrays over all trainers, and joins the rows of others.

        Every trainer gets the same bits, so their variables never drift apart.
        """
        if self._ring.size > 2 and sum(array.nbytes for array in summed) > _LARGE_BYTES:
            sums, parts = self._sum_in_pieces(summed), self.gather(joined)
        else:
            gathered = self.gather([*summed, *joined])
            sums = [functools.reduce(np.add, each) for each in gathered[: len(summed)]]
            parts = gathered[len(summed) :]
        sums = [x.reshape(local.shape) for x, local in zip(sums, summed, strict=True)]
        pairs = zip(parts, joined, strict=True)
        return sums, [np.concatenate(x).reshape(-1, *local.shape[1:]) for x, local in pairs]
