"""A source distribution of the installed estrata, so that replicas run the submitter's code."""

import importlib.metadata
import importlib.util
import io
import tarfile
from pathlib import Path

_PACKAGES = ("estrata", "trainer", "serving", "cloudml")
_SETUP = """from setuptools import find_packages, setup

setup(
    name="estrata",
    version={version!r},
    packages=find_packages(),
    package_data={{"": ["*.html"]}},
    install_requires={requirements!r},
)
"""


def source_folders() -> list[Path]:
    """Where each of the installed packages is."""
    folders = []
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        folders.append(Path(spec.origin).parent)
    return folders


def requirements() -> list[str]:
    """What the packages need, without the extras."""
    return [line for line in importlib.metadata.requires("estrata") or [] if "extra ==" not in line]


def build_sdist() -> tuple[str, bytes]:
    """Returns the archive's name and content. A wheel leaves no setup.py, so this writes one."""
    version = importlib.metadata.version("estrata")
    files = {"setup.py": _SETUP.format(version=version, requirements=requirements()).encode()}
    for folder in source_folders():
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".html"):
                files[path.relative_to(folder.parent).as_posix()] = path.read_bytes()
    root, content = f"estrata-{version}", io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{root}/{name}")
            member.size, member.mtime = len(data), 1_700_000_000  # A wheel cannot be from 1970.
            archive.addfile(member, io.BytesIO(data))
    return f"{root}.tar.gz", content.getvalue()
