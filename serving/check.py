"""Loads a SavedModel and predicts with it in a fresh process, as a server would.

python -m serving.check MODEL [ROWS.arrow OUTPUTS.npz]
"""

import gc
import os
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa

from estrata.errors import ServingError

_TIMEOUT_SECS = 900
_WARNING = "Warning: "


def load_in_clean_process(path: str, *files: str) -> list[str]:
    """Loads, warms up and calls the model as a server would. Returns warnings, or raises."""
    model = path if "://" in path else os.path.abspath(path)
    command = [sys.executable, "-m", "serving.check", model, *files]
    with tempfile.TemporaryDirectory() as folder:
        try:
            process = subprocess.run(
                command, capture_output=True, text=True, timeout=_TIMEOUT_SECS, cwd=folder
            )
        except subprocess.TimeoutExpired:
            raise ServingError(
                f"{path} did not load and predict within {_TIMEOUT_SECS} s."
            ) from None
    if process.returncode:
        cause = process.stderr.strip().splitlines()[-1:] or [f"exit code {process.returncode}"]
        raise ServingError(f"The model fails in a clean process: {cause[0]}")
    # The model's own ops may print too.
    return [line for line in process.stdout.splitlines() if line.startswith(_WARNING)]


def predict_in_clean_process(path: str, rows: pa.Table) -> dict[str, np.ndarray]:
    """Returns the default signature's outputs, after loading and warming up as a server does."""
    with tempfile.TemporaryDirectory() as folder:
        rows_path = os.path.join(folder, "rows.arrow")
        outputs_path = os.path.join(folder, "outputs.npz")
        with pa.ipc.new_file(rows_path, rows.schema) as writer:
            writer.write_table(rows)
        load_in_clean_process(path, rows_path, outputs_path)
        with np.load(outputs_path) as stored:
            return {n: v.astype(object) if v.dtype.kind == "S" else v for n, v in stored.items()}


def _main(path: str, *files: str) -> None:
    from serving.dry_run import try_signatures
    from serving.servable import Servable

    try:
        servable = Servable("candidate", 0, path)
        servable.warm_up()
        for warning in try_signatures(servable.model):
            print(_WARNING + " ".join(warning.split()))
    except ServingError as error:
        sys.exit(" ".join(str(error).split()))
    if not servable.model.signatures:
        sys.exit("it has no signature, so a server could answer no request.")
    if not files:
        return
    rows_path, outputs_path = files
    results = servable.model.run_rows(pa.ipc.open_file(rows_path).read_all())
    for name, values in results.items():
        if values.dtype == object:
            results[name] = values.astype(bytes)  # NumPy would pickle objects.
        elif not np.isfinite(values).all():
            sys.exit(f"its output {name!r} is not finite.")
    np.savez(outputs_path, **results)  # type: ignore[arg-type]


if __name__ == "__main__":
    gc.disable()  # Collecting takes a third of TensorFlow's start and exit.
    _main(*sys.argv[1:])
    gc.freeze()
