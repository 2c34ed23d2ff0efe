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
import pyarrow.csv
import pyarrow.parquet
from tensorflow_serving.apis import model_pb2

from estrata.columns.arrow import as_inputs, from_frame, match_names, numpy_type
from estrata.columns.list_cells import with_lists_as_cells
from estrata.columns.nested import with_fields
from estrata.columns.spelling import parse_text_columns
from estrata.errors import ServingError
from estrata.prediction.row_calls import Arrays, RowCalls, Run
from estrata.prediction.saved_model import DEFAULT_SIGNATURE
from serving.errors import RequestError
from serving.example_requests import ExampleRequests, example_input
from serving.metadata import ExportMetadata, export_metadata
from serving.transports import Grpc, Rest

T = TypeVar("T")
Data: TypeAlias = pd.DataFrame | str | os.PathLike[str]
_RETRIED = ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def _read_file(path: str, types: Mapping[str, pa.DataType] | None) -> pa.Table:
    if path.lower().endswith(".parquet"):
        # Nanoseconds end in 2262, and Spark and Hive write 9999-12-31.
        file = pyarrow.parquet.ParquetFile(path, coerce_int96_timestamp_unit="us")
        if types is None:
            return with_fields(file.read())
        parents = [name.partition(".")[0] for name in types]
        stored = match_names([*types, *parents], file.schema_arrow.names).values()
        return with_fields(file.read(list(stored)))
    parsing = pyarrow.csv.ParseOptions(
        delimiter="\t" if path.lower().endswith(".tsv") else ",", newlines_in_values=True
    )
    with pyarrow.csv.open_csv(path, parse_options=parsing) as header:
        wanted = dict.fromkeys(header.schema.names, pa.string()) if types is None else types
        found = {
            own: wanted[name] for name, own in match_names(wanted, header.schema.names).items()
        }
    converting = pyarrow.csv.ConvertOptions(column_types=found, include_columns=list(found))
    return pyarrow.csv.read_csv(path, parse_options=parsing, convert_options=converting)


def _read(data: Data, types: Mapping[str, pa.DataType] | None = None) -> pa.Table:
    """The columns that `types` names, or else all. The types are for a text file's cells."""
    if isinstance(data, pd.DataFrame):
        return from_frame(data, types)
    try:
        return _read_file(os.fspath(data), types)
    except pa.ArrowInvalid as error:
        raise ServingError(f"{os.fspath(data)}: {error}") from None


def _cell_types(inputs: Mapping[str, Any], as_text: Collection[str]) -> dict[str, pa.DataType]:
    return {
        name: pa.string()
        if name in as_text or numpy_type(info).kind == "O"
        else pa.from_numpy_dtype(numpy_type(info))
        for name, info in inputs.items()
    }


def _export_columns(
    data: Data, signature: Any, run: Run, batch_size: int, export: ExportMetadata
) -> pa.Table:
    spec = export.spec
    key = {spec.key: pa.string()} if spec.key else {}
    rows = _read(data, _cell_types(signature.inputs, export.spellings) | key)
    rows = with_lists_as_cells(parse_text_columns(rows, export.spellings), export.list_names)
    batches = [
        spec.columns(run(as_inputs(rows[start : start + batch_size], signature.inputs)))
        for start in range(0, rows.num_rows, batch_size)
    ]
    return spec.with_key(pa.Table.from_batches(batches, spec.schema), rows)


def _signature_columns(
    data: Data, signature: Any, run: Run, batch_size: int, examples_input: str | None
) -> pa.Table:
    calls = RowCalls(signature, run, batch_size)
    rows = _read(data, None if examples_input else _cell_types(signature.inputs, ()))
    starts = range(0, rows.num_rows, batch_size)
    if examples_input:
        requests = ExampleRequests(examples_input, signature, calls)
        tables = [requests.columns(rows[at : at + batch_size], at) for at in starts]
    else:
        batches = (as_inputs(rows[at : at + batch_size], signature.inputs) for at in starts)
        tables = list(map(calls.columns, batches))
    no_rows = pa.table(dict.fromkeys(sorted(signature.outputs), pa.nulls(0)))
    return pa.concat_tables(tables or [no_rows])


class Client:
    """Sends tables to a served model, in the types that its metadata asks for.

    Args:
        address: `http://host:8501`, `grpc://host:8500`, or the same with `https` or `grpcs`.
        timeout: The deadline of each request, in seconds.
        retries: How often a request is repeated if the server is unreachable or too slow.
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
        return dict(self._retrying(self._transport.signatures).signature_def)

    def _call(self, signatures: Mapping[str, Any], name: str, inputs: Arrays) -> Arrays:
        return self._retrying(self._transport.predict, name, signatures[name], inputs)

    def _metadata(self, signatures: Mapping[str, Any]) -> ExportMetadata | None:
        return export_metadata(signatures, functools.partial(self._call, signatures))

    def _columns(self, data: Data, name: str, batch_size: int) -> pa.Table | None:
        """None if a version whose outputs mean something else was loaded meanwhile."""
        if name not in (signatures := self.signatures()):
            raise ServingError(f"The model has no signature {name!r}, only {sorted(signatures)}.")
        if not signatures[name].inputs:
            raise ServingError(f"{name} has no input, so it cannot be given rows.")
        export, run = self._metadata(signatures), functools.partial(self._call, signatures, name)
        if not export or name not in (DEFAULT_SIGNATURE, "with_key"):
            # An export parses a feature of any type, so it would not correct a wrong guess.
            examples_input = None if export else example_input(signatures, name)
            return _signature_columns(data, signatures[name], run, batch_size, examples_input)
        columns = _export_columns(data, signatures[name], run, batch_size, export)
        has_positions = export.spec.classes or export.spec.labels[1:]
        return None if has_positions and export != self._metadata(self.signatures()) else columns

    def predict(
        self, data: Data, signature: str = DEFAULT_SIGNATURE, batch_size: int = 256
    ) -> pd.DataFrame:
        """Takes a DataFrame, or a CSV or Parquet file. Returns the columns of `estrata predict`."""
        for _ in range(1 + self._retries):
            if (table := self._columns(data, signature, batch_size)) is not None:
                frame = table.to_pandas()
                return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame
        raise ServingError("The model's outputs changed while it was predicting. Try again.")
