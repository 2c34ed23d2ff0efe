"""`estrata serve`: a local server for any SavedModel, with TF Serving's flags and protocol."""

import argparse
import asyncio
import concurrent.futures
import logging
import signal
import threading
from collections.abc import Callable, Sequence

import grpc
import tensorflow as tf
from aiohttp import web

from estrata.errors import ServingError
from serving import memory
from serving.servable import Servable
from serving.server import config
from serving.server.batching import Batcher, BatchingParameters
from serving.server.grpc_api import GrpcApi
from serving.server.monitoring import Monitor
from serving.server.registry import Registry
from serving.server.rest import RestApi, is_server_fault

_log = logging.getLogger("serving")
_DRAIN_SECS = 5
_MEMORY_FACTOR = 16  # All requests together may take this multiple of --max_request_bytes.
_MIN_MEMORY_BYTES = 1 << 30


def _registry(flags: argparse.Namespace) -> Registry:
    batching = None
    if flags.enable_batching:
        message = config.read_message(flags.batching_parameters_file, "BatchingParameters")
        batching = BatchingParameters.from_message(message)

    tags, session = flags.saved_model_tags.split(","), config.session_config(flags)

    def load(name: str, version: int, path: str) -> Servable:
        servable = Servable(name, version, path, tags=tags, config=session)
        if batching:
            servable.call = Batcher(servable.call, batching).run
        if flags.enable_model_warmup:
            servable.warm_up()
        return servable

    registry = Registry(load, flags)
    registry.configure(config.model_config(flags))
    registry.require_a_version_of_each()
    return registry


def _repeat(action: Callable[[], None], seconds: float, stopped: threading.Event) -> None:
    while seconds > 0 and not stopped.wait(seconds):
        try:
            action()
        except Exception as error:  # Serving must continue through a bad config edit or an outage.
            _log.error("Keeping the current models: %s", error)


def _grpc_addresses(flags: argparse.Namespace) -> list[str]:
    addresses = []
    if flags.port:
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        addresses.append(f"{host}:{flags.port}")
    if flags.grpc_socket_path:
        addresses.append(f"unix:{flags.grpc_socket_path}")
    return addresses


def _start_grpc(api: GrpcApi, flags: argparse.Namespace) -> grpc.Server:
    threads = concurrent.futures.ThreadPoolExecutor(flags.grpc_max_threads)
    server = grpc.server(threads, options=config.grpc_options(flags))
    server.add_generic_rpc_handlers(list(api.handlers()))
    credentials = config.grpc_credentials(flags.ssl_config_file)
    for address in _grpc_addresses(flags):
        try:
            if credentials:
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            hint = "does its folder exist" if address.startswith("unix:") else "is the port taken"
            if credentials:
                hint += f", and are the key and certificate in {flags.ssl_config_file} valid"
            raise ServingError(f"Cannot listen on {address}; {hint}?") from None
    server.start()
    return server


async def _serve_rest(api: RestApi, flags: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    logging.getLogger("aiohttp.server").addFilter(is_server_fault)
    runner = web.AppRunner(api.application(), access_log=None, shutdown_timeout=_DRAIN_SECS)
    await runner.setup()
    try:
        rest = ""
        if flags.rest_api_port:
            await web.TCPSite(runner, flags.host, flags.rest_api_port).start()
            rest = f", REST on http://{flags.host}:{flags.rest_api_port}/v1/models"
        _log.info("Ready: gRPC on %s%s", " and ".join(_grpc_addresses(flags)), rest)
        await stop.wait()
    except OSError:
        address = f"{flags.host}:{flags.rest_api_port}"
        raise ServingError(f"Cannot listen on {address}; is the port taken?") from None
    finally:
        await runner.cleanup()


def serve(arguments: Sequence[str], version: str) -> None:
    """Serves until SIGINT or SIGTERM, and then lets requests in flight finish."""
    flags = config.parse_flags(arguments)
    if flags.version:
        print(f"estrata ModelServer: {version}\nTensorFlow Library: {tf.__version__}")
        return
    memory.prepare_process()
    budget = memory.Budget(max(_MEMORY_FACTOR * flags.max_request_bytes, _MIN_MEMORY_BYTES))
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
    server = _start_grpc(GrpcApi(registry, monitor, budget), flags)
    try:
        with concurrent.futures.ThreadPoolExecutor(flags.rest_api_num_threads) as threads:
            timeout = flags.rest_api_timeout_in_ms / 1000
            max_bytes, cors = flags.max_request_bytes, flags.rest_api_enable_cors_support
            api = RestApi(registry, monitor, threads, timeout, max_bytes, budget, cors)
            asyncio.run(_serve_rest(api, flags))
    finally:
        stopped.set()
        server.stop(_DRAIN_SECS).wait()
