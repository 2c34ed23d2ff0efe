"""Starts TensorFlow's gRPC server. It has no authentication, so a local one stays on loopback."""

import contextlib
import ipaddress
import os
import socket
import sys

import psutil
import tensorflow as tf

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import Cluster, split_address

# A server cannot be stopped, so a later call in the same process reuses it.
_servers: dict[str, tf.distribute.Server] = {}


def is_reachable(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=2).close()
    except OSError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def is_started() -> bool:
    return bool(_servers)


def start_server(cluster: Cluster, config: tf.compat.v1.ConfigProto, protocol: str | None) -> None:
    address = cluster.address(cluster.role)
    if address in _servers:
        return
    try:
        server = tf.distribute.Server(
            cluster.tf_config()["cluster"],
            cluster.role.type,
            cluster.role.index,
            protocol=protocol,
            config=config,
            start=False,
        )
    except tf.errors.OpError as error:
        raise ClusterError(
            f"{cluster.role} could not listen on {address}; is the port taken? {error.message}"
        ) from None
    # The port is open now, but no request is answered before start().
    confine_to_loopback(cluster)
    server.start()
    _servers[address] = server


def confine_to_loopback(cluster: Cluster) -> None:
    """Binds the server's socket to the loopback device if the cluster gives it such an address.

    TensorFlow listens on every interface whatever the address, and has no option for it.
    """
    host, port = split_address(cluster.address(cluster.role))
    if not is_loopback(host):
        return
    if sys.platform != "linux":
        raise ClusterError("Only on Linux can TensorFlow's open port be kept off the network.")
    for listening in (True, False):
        for conn in psutil.Process().net_connections("tcp"):
            if conn.laddr[1:] != (port,) or (conn.status == psutil.CONN_LISTEN) != listening:
                continue
            if listening:
                with socket.socket(fileno=os.dup(conn.fd)) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            elif conn.raddr and not is_loopback(conn.raddr[0]):
                # This client connected before the socket was bound.
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(conn.fd)) as early:
                    early.shutdown(socket.SHUT_RDWR)
