"""A client for TF Serving and `estrata serve`, over REST or gRPC."""

import functools
import os
import random
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

from estrata.logging import native_log_off

with native_log_off():  # A client has no use for TensorFlow's notes on GPUs and compilers.
    import tensorflow  # noqa: F401

import pandas as pd
import pyarrow as pa
from tensorflow_serving.apis import model_pb2

from estrata.columns.arrow import (
    as_inputs,
    columns_for,
    from_frame,
    match_names,
    numpy_type,
    row_shape,
)
from estrata.columns.cells import MISSING_VALUE
from estrata.columns.list_cells import with_lists_as_text
from estrata.columns.parsing import CellFormat, parse_text_columns
from estrata.data.files.discovery import open_file
from estrata.data.files.formats import Split
from estrata.data.options import ReadOptions
from estrata.errors import ServingError
from estrata.prediction.input_files import SignatureFiles
from estrata.prediction.outputs import as_columns
from estrata.prediction.saved_model import DEFAULT_SIGNATURE
from estrata.prediction.signatures import (
    Arrays,
    Run,
    SignaturePredictor,
    concatenate,
    empty_outputs,
)
from serving.errors import RequestError
from serving.example_requests import ExampleRequests, example_input
from serving.metadata import ExportMetadata, export_metadata
from serving.transports import Grpc, Rest

T = TypeVar("T")
Data: TypeAlias = pd.DataFrame | str | os.PathLike[str]
_PLAIN_NUMBER = CellFormat(False, ".", MISSING_VALUE)  # Not a time; a decimal point.
_RETRIED = ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def _read(data: Data, names: Collection[str] | None = None) -> pa.Table:
    """Reads the named columns, or all of them. A text file's cells stay text."""
    if isinstance(data, pd.DataFrame):
        return from_frame(data, names)
    file = open_file(os.fspath(data), ReadOptions())
    present_names = match_names(names or filter(None, file.names), file.names).values()
    no_rows = pa.table(dict.fromkeys(present_names, pa.nulls(0)))
    tables = [pa.table(cells).select(no_rows.column_names) for cells, _ in file.read(Split())]
    return pa.concat_tables([no_rows, *tables], promote_options="default")


def _export_columns(
    data: Data, signature: Any, run: Run, batch_size: int, export: ExportMetadata
) -> pa.Table:
    """Predicts with a model trained by `estrata run`, parsing text as its training files were."""
    spec = export.spec
    rows = _read(data, [*signature.inputs, *filter(None, [spec.key])])
    columns_for(signature.inputs, rows)  # Raises for a missing column, even if no row is left.
    # Backward compatibility: a 0.1.0 export lists no formats, so its numbers are read as plain.
    scalars = [name for name, info in signature.inputs.items() if not row_shape(info)]
    numbers = [name for name in scalars if numpy_type(signature.inputs[name]).kind == "f"]
    formats = dict.fromkeys(numbers, _PLAIN_NUMBER) | export.formats
    rows = with_lists_as_text(parse_text_columns(rows, formats), export.list_names)
    batches = [
        spec.columns(run(as_inputs(rows[start : start + batch_size], signature.inputs)))
        for start in range(0, rows.num_rows, batch_size)
    ]
    return spec.with_key(pa.Table.from_batches(batches, spec.schema), rows)


def _named_input_outputs(data: Data, predictor: SignaturePredictor) -> Arrays:
    if isinstance(data, pd.DataFrame):
        return predictor(from_frame(data, predictor.inputs.named))
    files = SignatureFiles(predictor.inputs, ReadOptions())
    parts = [batch.predict(predictor) for batch in files.read_split(files.open(os.fspath(data)))]
    return concatenate(parts) if parts else empty_outputs(predictor.signature)


class Client:
    """Sends tables to a served model, in the types that its metadata asks for.

    Args:
        address: `http://host:8501`, `grpc://host:8500`, or the same with `https` or `grpcs`.
        model: The name under which the model is served.
        version: The version to call. By default, the newest.
        label: A version's label, instead of `version`.
        timeout: The deadline of each request, in seconds.
        retries: How often a request is repeated if the server is unreachable or too slow.

    Example:
        client = Client("grpc://localhost:8500", "fares", timeout=10)
        predictions = client.predict(frame)
    """

    def __init__(
        self,
        address: str,
        model: str = "default",
        version: int | None = None,
        label: str | None = None,
        timeout: float = 30.0,
        retries: int = 4,
    ) -> None:
        scheme = urlsplit(address).scheme
        if scheme not in ("http", "https", "grpc", "grpcs"):
            raise ServingError(
                "The address must begin with http://, https://, grpc:// or grpcs://, not "
                f"{address!r}."
            )
        if version is not None and label is not None:
            raise ServingError("Give a version or a label, not both.")
        spec = model_pb2.ModelSpec(
            name=model, version=None if version is None else {"value": version}, version_label=label
        )
        transport = Rest if scheme.startswith("http") else Grpc
        self._transport = transport(address, spec, timeout)
        self._retries = retries

    def _retrying(self, call: Callable[..., T], *arguments: Any) -> T:
        for attempt in range(self._retries):
            try:
                return call(*arguments)
            except RequestError as error:
                if error.code not in _RETRIED:
                    raise
            time.sleep(min(0.25 * 2**attempt, 8) * random.uniform(0.5, 1))
        return call(*arguments)

    def signatures(self) -> dict[str, Any]:
        """The served model's `SignatureDef`s, by name."""
        return dict(self._retrying(self._transport.signatures).signature_def)

    def _call(self, signatures: Mapping[str, Any], name: str, inputs: Arrays) -> Arrays:
        return self._retrying(self._transport.predict, name, signatures[name], inputs)

    def _metadata(self, signatures: Mapping[str, Any]) -> ExportMetadata | None:
        return export_metadata(signatures, functools.partial(self._call, signatures))

    def _columns(self, data: Data, name: str, batch_size: int) -> pa.Table | None:
        """Returns the predictions, or None if a version with other outputs was loaded meanwhile."""
        if name not in (signatures := self.signatures()):
            raise ServingError(f"The model has no signature {name!r}, only {sorted(signatures)}.")
        if not (signature := signatures[name]).inputs:
            raise ServingError(f"{name} has no input, so it cannot be given rows.")
        export, run = self._metadata(signatures), functools.partial(self._call, signatures, name)
        if not export or name not in (DEFAULT_SIGNATURE, "with_key"):
            # Estrata's exports accept a feature of any type, so their errors cannot reveal types.
            if alias := None if export else example_input(signatures, name):
                outputs = ExampleRequests(alias, signature, run, batch_size).outputs(_read(data))
            else:
                predictor = SignaturePredictor(name, signature, run, {}, batch_size)
                outputs = _named_input_outputs(data, predictor)
            return pa.table(as_columns(outputs, signature))
        columns = _export_columns(data, signature, run, batch_size, export)
        is_ordered = export.spec.classes or export.spec.labels[1:]
        return None if is_ordered and export != self._metadata(self.signatures()) else columns

    def predict(
        self, data: Data, signature: str = DEFAULT_SIGNATURE, batch_size: int = 256
    ) -> pd.DataFrame:
        """Returns the columns of `estrata predict`, on the index of `data` if it has one.

        Args:
            data: A DataFrame, or the path of a file in any format that `estrata predict` reads.
            signature: The signature to call.
            batch_size: The most rows in one request.

        Example:
            frame.join(client.predict(frame, batch_size=1000))
        """
        for _ in range(1 + self._retries):
            if (table := self._columns(data, signature, batch_size)) is not None:
                frame = table.to_pandas()
                return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame
        raise ServingError("The model's outputs changed while it was predicting. Try again.")
