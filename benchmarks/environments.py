"""The peers' installations, each made on first use and apart from estrata's own."""

import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_FOLDER = _ROOT / "benchmarks/.peers"
_UV = [sys.executable, "-m", "uv"]
_RELEASE = "ba6f8da"
_REQUIREMENTS = {
    "duckdb": ["duckdb>=2,<3"],
    "lightgbm": ["lightgbm>=4.5,<5", "pandas", "pyarrow", "scikit-learn"],
    "tensorflow-2.15": ["--compile-bytecode", "tensorflow==2.15.1", "-e", f"{_ROOT}[test]"],
    "tfma": ["--compile-bytecode", "tensorflow-model-analysis==0.52.0"],
    "torch": ["torch==2.13.0", "numpy"],
}


def _uv(*arguments: str | Path) -> None:
    subprocess.run([*_UV, "--quiet", *map(str, arguments)], check=True, timeout=3600)


def peer_python(name: str) -> Path:
    folder = _FOLDER / name
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        _uv("venv", "--clear", "--python", sys.executable, folder)
        _uv("pip", "install", "--python", python, *_REQUIREMENTS[name])
        (folder / "ready").touch()
    return python


def released(program: str = "bin/estrata") -> list[str]:
    """Runs the command of 0.1.0, or a Python that has it, with TensorFlow 2.15."""
    folder, python = _FOLDER / "released", peer_python("tensorflow-2.15")
    if not (folder / "ready").exists():
        source = f"git+file://{_ROOT}@{_RELEASE}"
        options = ["--compile-bytecode", "--no-deps", "--python", str(python)]
        # DuckDB is the one that only 0.1.0 has.
        _uv("pip", "install", *options, "--target", folder, source, *_REQUIREMENTS["duckdb"])
        (folder / "ready").touch()
    # Its roles are started with -m, which would find a checkout in the working folder first.
    return ["env", f"PYTHONPATH={folder}", "PYTHONSAFEPATH=1", str(folder / program)]
