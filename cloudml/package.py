"""The archives that replicas install: the submitter's estrata, and the user's own packages."""

import gzip
import importlib.metadata
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from estrata.errors import CloudError

_PACKAGES = ("estrata", "trainer", "serving", "cloudml")
_ALIAS = "estrata/process/trainer_alias.py"
_ARCHIVES = (".tar.gz", ".whl", ".zip")
_BUILD_SECS = 600


class Archive(NamedTuple):
    name: str
    content: bytes


def source_folders() -> list[Path]:
    return [Path(importlib.import_module(package).__path__[0]) for package in _PACKAGES]


def requirements() -> list[str]:
    """Returns estrata's requirements, without those of its extras."""
    return [line for line in importlib.metadata.requires("estrata") or [] if "extra ==" not in line]


def _sources(folder: Path, prefix: str, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix in suffixes]
    return {f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths}


def _sdist(name: str, version: str, files: Mapping[str, bytes], **setup: Any) -> Archive:
    folders = {path.rpartition("/")[0] for path in files if "/" in path}
    packages = sorted(folder.replace("/", ".") for folder in folders)
    setup |= {"name": name, "version": version, "packages": packages}
    script = f"from setuptools import setup\n\nsetup(**{setup!r})\n"
    root, content = f"{name}-{version}", io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for path, data in {"setup.py": script.encode(), **files}.items():
            member = tarfile.TarInfo(f"{root}/{path}")
            member.size, member.mtime = len(data), 1_700_000_000  # A wheel cannot be from 1970.
            archive.addfile(member, io.BytesIO(data))
    return Archive(f"{root}.tar.gz", gzip.compress(content.getvalue(), mtime=0))


def build_sdist() -> Archive:
    """Packs the installed estrata. As in the wheel, the name `trainer` stays free for users."""
    folders = source_folders()
    files: dict[str, bytes] = {}
    for folder in folders:
        prefix = "estrata/bundled/trainer" if folder.name == "trainer" else folder.name
        files |= _sources(folder, prefix, (".py", ".html"))
    # A checkout keeps the alias at _ALIAS; an installed wheel keeps it as trainer.py.
    alias = files.pop(_ALIAS, None) or (folders[0].parent / "trainer.py").read_bytes()
    return _sdist(
        "estrata",
        importlib.metadata.version("estrata"),
        files | {"trainer.py": alias},
        py_modules=["trainer"],
        package_data={"": ["*.html"]},
        install_requires=requirements(),
        entry_points={"console_scripts": ["estrata = estrata.process.console:main"]},
    )


def _is_project(folder: Path) -> bool:
    if (folder / "setup.py").is_file() or (folder / "setup.cfg").is_file():
        return True
    settings = folder / "pyproject.toml"  # It may hold nothing but a linter's settings.
    text = settings.read_text(errors="replace") if settings.is_file() else ""
    return "[build-system]" in text or "[project]" in text


def _build_project(folder: Path) -> Archive:
    def leftovers() -> set[Path]:
        return {*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")}

    existing = leftovers()
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", output]
        try:
            done = subprocess.run(
                [*command, folder], cwd=output, capture_output=True, text=True, timeout=_BUILD_SECS
            )
        except subprocess.TimeoutExpired:
            raise CloudError(f"Building {folder} took over {_BUILD_SECS} s.") from None
        finally:
            for egg_info in leftovers() - existing:
                shutil.rmtree(egg_info, ignore_errors=True)
        if done.returncode:
            log = (done.stdout + done.stderr).strip()[-2000:]
            raise CloudError(f"cloud.package: {folder} does not build:\n\n{log}")
        (built,) = Path(output).glob("*.tar.gz")
        return Archive(built.name, built.read_bytes())


def build_package(path: str) -> Archive:
    """Packs a project's folder or a Python package's folder, as gcloud did, or reads an archive."""
    source = Path(path)
    if source.is_file() and path.endswith(_ARCHIVES):
        return Archive(source.name, source.read_bytes())
    if _is_project(source):
        return _build_project(source)
    if (source / "__init__.py").is_file():
        if _is_project(source.parent):
            return _build_project(source.parent)
        return _sdist(source.name, "0", _sources(source, source.name, (".py",)))
    if not source.exists():
        raise CloudError(f"cloud.package: no such file or folder: {path}")
    raise CloudError(
        f"cloud.package must be a folder with a setup.py, pyproject.toml or __init__.py, or a "
        f"{', '.join(_ARCHIVES)} file, not {path}."
    )
