"""Submits jobs to Vertex AI and deploys models there, through google-cloud-aiplatform."""

import base64
import concurrent.futures
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import requests
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import aiplatform_v1, storage
from google.cloud.storage.retry import DEFAULT_RETRY
from google.protobuf import json_format

from estrata.errors import CloudError
from estrata.storage.checksums import crc32c

_CALL_SECS = 120
_OPERATION_SECS = 3600
_CUSTOM, _TUNING = "custom_job", "hyperparameter_tuning_job"
_JOB_NAME = re.compile(
    r"projects/([^/]+)/locations/([a-z0-9-]+)/(customJobs|hyperparameterTuningJobs)/[^/]+"
)


def as_message(spec: dict[str, Any]) -> Any:
    """Converts a specification to the SDK's message type, which rejects unknown fields."""
    kind = aiplatform_v1.HyperparameterTuningJob if "studySpec" in spec else aiplatform_v1.CustomJob
    try:
        return kind.from_json(json.dumps(spec))
    except json_format.ParseError as error:
        raise CloudError(f"Vertex AI would not accept the job: {error}") from None


@contextlib.contextmanager
def _as_cloud_errors(action: str) -> Iterator[None]:
    try:
        yield
    except auth_exceptions.GoogleAuthError as error:
        raise CloudError(
            f"Cannot {action}: {error} Try `gcloud auth application-default login`."
        ) from None
    except (exceptions.GoogleAPIError, requests.RequestException) as error:
        raise CloudError(f"Cannot {action}: {error}") from None
    except concurrent.futures.TimeoutError:
        raise CloudError(
            f"Stopped waiting to {action} after an hour; it may still finish."
        ) from None


def _job_kind(name: str) -> str:
    return _CUSTOM if "/customJobs/" in name else _TUNING


@dataclasses.dataclass(frozen=True)
class Vertex:
    """A client for one project and region.

    `emulator` is the URL of a local stand-in for Google's APIs. It is sent no credentials.
    """

    project: str
    region: str
    emulator: str | None = None

    @classmethod
    def for_job(cls, name: str, emulator: str | None = None) -> "Vertex":
        if not (parts := _JOB_NAME.fullmatch(name)):
            raise CloudError(
                "A job's name is projects/P/locations/R/customJobs/ID, as submit prints it, "
                f"not {name!r}."
            )
        return cls(parts[1], parts[2], emulator)

    @property
    def _parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def _client(self, service: Any) -> Any:
        if not re.fullmatch(r"[a-z0-9-]+", self.region):  # It becomes part of a host name.
            raise CloudError(f"{self.region!r} is not a region, such as us-central1.")
        address = {"api_endpoint": self.emulator or f"{self.region}-aiplatform.googleapis.com"}
        return service(transport="rest", credentials=self._credentials(), client_options=address)

    def _credentials(self) -> AnonymousCredentials | None:
        return AnonymousCredentials() if self.emulator else None

    def upload(self, content: IO[bytes], uri: str) -> None:
        """Uploads a file, unless the object already has the same checksum."""
        bucket, _, name = uri.removeprefix("gs://").partition("/")
        address = {"api_endpoint": self.emulator} if self.emulator else None
        with _as_cloud_errors(f"upload {uri}"):
            client = storage.Client(self.project, self._credentials(), client_options=address)
            checksum = base64.b64encode(crc32c(content)).decode()
            with contextlib.suppress(exceptions.Forbidden):  # The account may lack read access.
                existing = client.bucket(bucket).get_blob(name, timeout=_CALL_SECS)
                if existing and existing.crc32c == checksum:
                    return
            blob, size = client.bucket(bucket).blob(name), content.seek(0, 2)
            blob.crc32c = checksum  # The service refuses content that does not match.
            blob.upload_from_file(
                content, rewind=True, size=size, timeout=_CALL_SECS, retry=DEFAULT_RETRY
            )

    def _call_job_service(self, verb: str, kind: str, **request: Any) -> Any:
        with _as_cloud_errors(f"{verb} the job"):
            call = getattr(self._client(aiplatform_v1.JobServiceClient), f"{verb}_{kind}")
            return call(**request, timeout=_CALL_SECS)

    def submit(self, spec: dict[str, Any]) -> str:
        kind = _TUNING if "studySpec" in spec else _CUSTOM
        request = {"parent": self._parent, kind: as_message(spec)}
        return str(self._call_job_service("create", kind, **request).name)

    def status(self, name: str) -> Any:
        return self._call_job_service("get", _job_kind(name), name=name)

    def cancel(self, name: str) -> None:
        self._call_job_service("cancel", _job_kind(name), name=name)

    def deploy(
        self,
        artifact: str,
        name: str,
        image: str,
        endpoint: str | None,
        machine_type: str,
        replicas: int,
    ) -> str:
        """Registers a model and gives it all of an endpoint's traffic. Returns the endpoint's name.

        Without `endpoint`, uses the endpoint named after the model, and creates it if needed.
        """
        container: dict[str, Any] = {"image_uri": image}
        if "/vertex-ai/prediction/" not in image:  # The routes of Dockerfile.prediction.
            container["ports"] = [{"container_port": 8080}]
            container["predict_route"] = "/v1/models/model:predict"
            container["health_route"] = "/v1/models/model/metadata"
        with _as_cloud_errors("find the endpoint"):
            endpoints = self._client(aiplatform_v1.EndpointServiceClient)
            if endpoint:
                full_name = endpoint if "/" in endpoint else f"{self._parent}/endpoints/{endpoint}"
                matches = [endpoints.get_endpoint(name=full_name, timeout=_CALL_SECS)]
            else:
                request = {"parent": self._parent, "filter": f"display_name={json.dumps(name)}"}
                matches = list(endpoints.list_endpoints(request, timeout=_CALL_SECS))
        if len(matches) > 1:
            raise CloudError(
                f"{len(matches)} endpoints are called {name!r}; choose one with --endpoint."
            )
        with _as_cloud_errors("register the model"):
            models = self._client(aiplatform_v1.ModelServiceClient)
            model = {"display_name": name, "artifact_uri": artifact, "container_spec": container}
            upload = models.upload_model(parent=self._parent, model=model, timeout=_CALL_SECS)
            model_name = upload.result(_OPERATION_SECS).model
        with _as_cloud_errors(f"deploy the registered model {model_name}"):
            if not matches:
                creation = endpoints.create_endpoint(
                    parent=self._parent, endpoint={"display_name": name}, timeout=_CALL_SECS
                )
                matches = [creation.result(_OPERATION_SECS)]
            machine = {"machine_type": machine_type}
            resources = {"machine_spec": machine, "min_replica_count": replicas}
            deployed = {"model": model_name, "display_name": name, "dedicated_resources": resources}
            # "0" stands for the model being deployed.
            change: dict[str, Any] = {"endpoint": matches[0].name, "deployed_model": deployed}
            change["traffic_split"] = {"0": 100}
            endpoints.deploy_model(change, timeout=_CALL_SECS).result(_OPERATION_SECS)
        return str(matches[0].name)
