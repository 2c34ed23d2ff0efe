"""TF Serving's flags and configuration files."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import grpc
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from tensorflow_serving.config import model_server_config_pb2

from estrata import storage
from estrata.errors import ServingError
from serving.errors import RequestError

# tensorflow-serving-api lacks these messages. Only the fields that this server honours are
# declared, so that a file with any other is refused.
_MESSAGES = """
name: "estrata_serving.proto" syntax: "proto3"
message_type { name: "Number" field { name: "value" number: 1 type: TYPE_INT64 } }
message_type { name: "Switch" field { name: "value" number: 1 type: TYPE_BOOL } }
message_type { name: "BatchingParameters"
  field { name: "max_batch_size" number: 1 type_name: "Number" }
  field { name: "batch_timeout_micros" number: 2 type_name: "Number" }
  field { name: "max_enqueued_batches" number: 3 type_name: "Number" }
  field { name: "num_batch_threads" number: 4 type_name: "Number" }
  field { name: "allowed_batch_sizes" number: 6 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "enable_large_batch_splitting" number: 8 type_name: "Switch" } }
message_type { name: "PrometheusConfig"
  field { name: "enable" number: 1 type: TYPE_BOOL }
  field { name: "path" number: 2 type: TYPE_STRING } }
message_type { name: "SSLConfig"
  field { name: "server_key" number: 1 type: TYPE_STRING }
  field { name: "server_cert" number: 2 type: TYPE_STRING }
  field { name: "custom_ca" number: 3 type: TYPE_STRING }
  field { name: "client_verify" number: 4 type: TYPE_BOOL } }
message_type { name: "MonitoringConfig"
  field { name: "prometheus_config" number: 1 type_name: "PrometheusConfig" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto()))
# Many, so that requests waiting for a batch to fill do not block those that would fill it.
_THREADS = 64


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ServingError(
            message.replace("unrecognized arguments", "This server does not implement")
        )


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "1")


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="estrata serve",
        description="Serve SavedModels locally, with the flags and protocol of TF Serving.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    for name, default, meaning in (
        ("model_base_path", "", "the folder of numbered versions"),
        ("model_name", "default", "the name in requests"),
        ("port", 8500, "the gRPC port; with --grpc_socket_path, 0 turns it off"),
        ("grpc_socket_path", "", "a UNIX socket for gRPC, besides the port"),
        ("grpc_channel_arguments", "", "gRPC server options, as name=value,name=value"),
        ("grpc_max_threads", _THREADS, "the gRPC calls that are answered at once"),
        ("ssl_config_file", "", "an SSLConfig file, for TLS on gRPC; REST stays plain"),
        ("rest_api_port", 8501, "the REST port; 0 turns it off"),
        ("rest_api_timeout_in_ms", 30_000, "the longest a REST call may take"),
        ("rest_api_num_threads", _THREADS, "the REST calls that are answered at once"),
        ("rest_api_enable_cors_support", False, "let a web page of any origin call REST"),
        ("saved_model_tags", "serve", "the tags of the graph to load, with commas between"),
        ("tensorflow_intra_op_parallelism", 0, "the threads within an op; 0 is one per core"),
        ("tensorflow_inter_op_parallelism", 0, "the ops that run at once; 0 is one per core"),
        ("tensorflow_session_parallelism", 0, "sets both of the above, if neither is given"),
        ("num_load_threads", 0, "the models that load at once; 0 loads them in turn"),
        ("file_system_poll_wait_seconds", 1.0, "how often to look for versions; 0 looks once"),
        ("max_num_load_retries", 5, "how many times to retry a version that fails to load"),
        ("load_retry_interval_micros", 60_000_000, "the wait between those retries"),
        ("model_config_file", "", "a ModelServerConfig, replacing the name and path flags"),
        ("model_config_file_poll_wait_seconds", 0.0, "how often to reread it; 0 reads once"),
        ("allow_version_labels_for_unavailable_models", False, "allow labels on unloaded versions"),
        ("enable_model_warmup", True, "replay a version's warm-up requests before serving it"),
        ("enable_batching", False, "join concurrent requests"),
        ("batching_parameters_file", "", "a BatchingParameters file"),
        ("monitoring_config_file", "", "a MonitoringConfig file, to turn on Prometheus"),
        ("host", "127.0.0.1", "the address to listen on; there is no authentication"),
        ("max_request_bytes", 64 << 20, "the largest request"),
        ("version", False, "show the version, and exit"),
    ):
        parsing: Any = {"type": type(default)}
        if isinstance(default, bool):
            parsing = {"type": _switch, "nargs": "?", "const": True}
        parser.add_argument(f"--{name}", default=default, help=meaning, metavar="VALUE", **parsing)
    flags = parser.parse_args(arguments)
    if flags.version:
        return flags
    if not flags.model_base_path and not flags.model_config_file:
        raise ServingError("Give --model_base_path or --model_config_file.")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise ServingError("--batching_parameters_file needs --enable_batching.")
    if min(flags.grpc_max_threads, flags.rest_api_num_threads) < 1:
        raise ServingError("--grpc_max_threads and --rest_api_num_threads must be positive.")
    if not flags.port and not flags.grpc_socket_path:
        raise ServingError("Give --port or --grpc_socket_path.")
    if flags.port and flags.port == flags.rest_api_port:
        raise ServingError("--port and --rest_api_port must differ.")
    return flags


def session_config(flags: argparse.Namespace) -> Any:
    intra, inter = flags.tensorflow_intra_op_parallelism, flags.tensorflow_inter_op_parallelism
    both = flags.tensorflow_session_parallelism
    if min(intra, inter, both) > 0:
        raise ServingError(
            "Give --tensorflow_session_parallelism or the two that it stands for, not all three."
        )
    if max(intra, inter) <= 0:
        intra = inter = both
    if not intra and not inter:
        return None  # Each model then uses its default session config.
    return tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=intra, inter_op_parallelism_threads=inter
    )


def grpc_options(flags: argparse.Namespace) -> list[tuple[str, int | str]]:
    options: dict[str, int | str] = {
        "grpc.max_receive_message_length": flags.max_request_bytes,
        "grpc.max_send_message_length": -1,
        "grpc.so_reuseport": 0,  # Otherwise a second server would silently share the port.
        "grpc.http2.bdp_probe": 0,  # Otherwise gRPC would buffer the waiting requests.
    }
    for argument in filter(None, flags.grpc_channel_arguments.split(",")):
        name, equals, value = argument.partition("=")
        if not name or not equals:
            raise ServingError(f"--grpc_channel_arguments takes name=value, not {argument!r}.")
        is_number = re.fullmatch(r"[+-]?[0-9]{1,10}", value) and -(2**31) <= int(value) < 2**31
        options[name] = int(value) if is_number else value
    return list(options.items())


def grpc_credentials(path: str) -> grpc.ServerCredentials | None:
    if not path:
        return None
    ssl = read_message(path, "SSLConfig")
    if not ssl.server_key or not ssl.server_cert or (ssl.client_verify and not ssl.custom_ca):
        raise ServingError(
            f"{path} needs server_key and server_cert, and custom_ca if it has client_verify."
        )
    pair = (ssl.server_key.encode(), ssl.server_cert.encode())
    return grpc.ssl_server_credentials([pair], ssl.custom_ca.encode() or None, ssl.client_verify)


def read_message(path: str, proto: Any) -> Any:
    """Reads a text-format message. `proto` is a class, or the name of one declared above."""
    if isinstance(proto, str):
        proto = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(proto))
    if not path:
        return proto()
    try:
        return text_format.Parse(storage.read_bytes(path).decode("utf-8-sig"), proto())
    except (OSError, text_format.ParseError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, text_format.ParseError) and proto.DESCRIPTOR.name == "SSLConfig":
            cause = f"line {error.GetLine()} is not valid."  # The error may quote the private key.
        raise ServingError(f"Cannot use {path}: {cause}") from None


def model_config(flags: argparse.Namespace) -> Any:
    config = read_message(flags.model_config_file, model_server_config_pb2.ModelServerConfig)
    if not flags.model_config_file:
        base = flags.model_base_path
        config.model_config_list.config.add(
            name=flags.model_name, base_path=base if "://" in base else os.path.abspath(base)
        )
    return config


def check_model_config(config: Any) -> None:
    if config.WhichOneof("config") != "model_config_list":
        raise RequestError("The model configuration needs a model_config_list.")
    names = [model.name for model in config.model_config_list.config]
    for model in config.model_config_list.config:
        if not model.name or names.count(model.name) > 1:
            raise RequestError(f"Each model needs a name of its own, not {model.name!r}.")
        if not os.path.isabs(model.base_path) and "://" not in model.base_path:
            raise RequestError(
                f"Expected model {model.name} to have an absolute path or URI; got "
                f"{model.base_path!r}."
            )
        if model.model_platform not in ("", "tensorflow") or model.HasField("logging_config"):
            raise RequestError(
                f"{model.name}: other platforms and logging_config are not implemented.",
                "UNIMPLEMENTED",
            )
