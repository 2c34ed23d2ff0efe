"""`estrata serve`: a local server for any SavedModel, with TF Serving's flags and protocol."""

import argparse
import asyncio
import concurrent.futures
import logging
import signal
import threading
from collections.abc import Callable, Sequence

import grpc
from aiohttp import web

from serving.errors import ServingError
from serving.servable import Servable
from serving.server import config
from serving.server.batching import Batcher, BatchingParameters
from serving.server.grpc_api import GrpcApi
from serving.server.monitoring import Monitor
from serving.server.registry import LoadPolicy, Registry
from serving.server.rest import RestApi

_log = logging.getLogger("serving")
# Enough that requests which wait for a batch to fill leave room for the ones that would fill it.
_THREADS = 64
_DRAIN_SECS = 5


def _registry(flags: argparse.Namespace) -> Registry:
    batching = None
    if flags.enable_batching:
        message = config.read_message(flags.batching_parameters_file, "BatchingParameters")
        batching = BatchingParameters.from_message(message)

    def load(name: str, version: int, path: str) -> Servable:
        servable = Servable(name, version, path, flags.max_request_bytes)
        if batching:
            servable.call = Batcher(servable.model.run, batching).run
        if flags.enable_model_warmup:
            servable.warm_up()
        return servable

    policy = LoadPolicy(
        load,
        flags.max_num_load_retries,
        flags.load_retry_interval_micros / 1e6,
        flags.allow_version_labels_for_unavailable_models,
    )
    registry = Registry(policy)
    registry.configure(config.model_config(flags))
    registry.require_a_version_of_each()
    return registry


def _repeat(action: Callable[[], None], seconds: float, stopped: threading.Event) -> None:
    while seconds > 0 and not stopped.wait(seconds):
        try:
            action()
        except Exception as error:  # What is being served must outlast a bad edit or an outage.
            _log.error("Keeping the current models: %s", error)


def _port_error(host: str, port: int) -> ServingError:
    return ServingError(f"Cannot listen on {host}:{port}; is the port taken?")


def _start_grpc(api: GrpcApi, flags: argparse.Namespace) -> grpc.Server:
    options = [
        ("grpc.max_receive_message_length", flags.max_request_bytes),
        ("grpc.max_send_message_length", -1),
        ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
    ]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(_THREADS), options=options)
    api.add_to(server)
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    try:
        server.add_insecure_port(f"{host}:{flags.port}")
    except RuntimeError:
        raise _port_error(flags.host, flags.port) from None
    server.start()
    return server


async def _serve_rest(api: RestApi, flags: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(api.application(), access_log=None, shutdown_timeout=_DRAIN_SECS)
    await runner.setup()
    try:
        rest = ""
        if flags.rest_api_port:
            await web.TCPSite(runner, flags.host, flags.rest_api_port).start()
            rest = f", REST on http://{flags.host}:{flags.rest_api_port}/v1/models"
        _log.info("Ready: gRPC on %s:%d%s", flags.host, flags.port, rest)
        await stop.wait()
    except OSError:
        raise _port_error(flags.host, flags.rest_api_port) from None
    finally:
        await runner.cleanup()


def serve(arguments: Sequence[str]) -> None:
    """Serves until SIGINT or SIGTERM, and then lets requests in flight finish."""
    flags = config.parse_flags(arguments)
    _log.addHandler(logging.StreamHandler())
    _log.setLevel(logging.INFO)
    _log.propagate = False
    monitoring = config.read_message(flags.monitoring_config_file, "MonitoringConfig")
    monitor = Monitor(monitoring.prometheus_config)
    registry, stopped = _registry(flags), threading.Event()

    def reconfigure() -> None:
        registry.configure(config.model_config(flags))

    for action, seconds in (
        (registry.refresh, flags.file_system_poll_wait_seconds),
        (reconfigure, flags.model_config_file_poll_wait_seconds),
    ):
        threading.Thread(target=_repeat, args=(action, seconds, stopped), daemon=True).start()
    server = _start_grpc(GrpcApi(registry, monitor), flags)
    try:
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
            timeout = flags.rest_api_timeout_in_ms / 1000
            api = RestApi(registry, monitor, threads, timeout, flags.max_request_bytes)
            asyncio.run(_serve_rest(api, flags))
    finally:
        stopped.set()
        server.stop(_DRAIN_SECS).wait()
