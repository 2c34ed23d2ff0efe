"""A Kubeflow TFJob, and the ConfigMap that carries its files."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from cloudml import specs
from cloudml.settings import Cloud, Machine
from estrata.errors import CloudError

FOLDER = "/etc/estrata"
_DEFAULT_HOURS = 7 * 24  # As on Vertex AI.
# `kubectl apply` copies a resource, with its archives in base64, into an annotation of 256 KiB.
_MAX_BYTES = 180_000
_SPOT = "cloud.google.com/gke-spot"


def _node_selector(machine: Machine, is_spot: bool) -> dict[str, str]:
    labels = {}
    if "type" in machine.model_fields_set:  # Few clusters have the default, Vertex AI's type.
        labels["node.kubernetes.io/instance-type"] = machine.type
    if machine.accelerator and machine.accelerator != "any":
        labels["cloud.google.com/gke-accelerator"] = machine.accelerator.lower().replace("_", "-")
    if is_spot:
        labels[_SPOT] = "true"
    return labels


def _pod(cloud: Cloud, role: str, name: str, program: specs.Program) -> dict[str, Any]:
    machine = cloud.machine_for(role)
    container: dict[str, Any] = {"name": "tensorflow", "image": cloud.required("image")}
    container |= specs.container_fields(program)
    container["volumeMounts"] = [{"name": "job", "mountPath": FOLDER}]
    if machine.accelerator:
        container["resources"] = {"limits": {"nvidia.com/gpu": machine.accelerator_count}}
    pod: dict[str, Any] = {
        "containers": [container],
        "volumes": [{"name": "job", "configMap": {"name": name}}],
        "terminationGracePeriodSeconds": 120,  # Time for a last checkpoint.
    }
    if selector := _node_selector(machine, cloud.spot):
        pod["nodeSelector"] = selector
    if cloud.spot:
        pod["tolerations"] = [{"key": _SPOT, "value": "true", "effect": "NoSchedule"}]
    if cloud.service_account:
        pod["serviceAccountName"] = cloud.service_account
    # Istio's sidecar would outlive the role, and intercept the traffic between roles.
    return {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": pod}


def _config_map(name: str, files: Mapping[str, str | bytes]) -> dict[str, Any]:
    if (size := sum(map(len, files.values()))) > _MAX_BYTES:
        raise CloudError(
            f"A TFJob carries up to {_MAX_BYTES:,} bytes of files, and these have {size:,}. "
            "Put the code in the image instead."
        )
    config: dict[str, Any] = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
    for file, content in files.items():
        if isinstance(content, bytes):
            config.setdefault("binaryData", {})[file] = base64.b64encode(content).decode()
        else:
            config.setdefault("data", {})[file] = content
    return config


def tf_job(
    cloud: Cloud, name: str, program: specs.Program, files: Mapping[str, str | bytes]
) -> list[dict[str, Any]]:
    """Returns a ConfigMap that holds `files`, and a TFJob whose pods mount it at `FOLDER`."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])?", name):
        raise CloudError(
            f"A TFJob's name is up to 50 lower-case letters, digits and hyphens, not {name!r}."
        )
    if not re.fullmatch(r"[a-z0-9.-]*", cloud.service_account or ""):
        raise CloudError(
            "In a TFJob, cloud.service_account names a Kubernetes service account, not "
            f"{cloud.service_account!r}."
        )
    replicas = {}
    for role, count in cloud.replicas.items():
        if count:
            replicas["PS" if role == "ps" else role.capitalize()] = {
                "replicas": count,
                "restartPolicy": "ExitCode",
                "template": _pod(cloud, role, name, program),
            }
    # Without a deadline, a role that runs out of memory is restarted for ever.
    seconds = specs.to_seconds(cloud.timeout_hours or _DEFAULT_HOURS)
    policy = {"cleanPodPolicy": "Running", "activeDeadlineSeconds": seconds}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": name}}
    spec = {"runPolicy": policy, "tfReplicaSpecs": replicas}
    return [_config_map(name, files), {**job, "spec": spec}]
