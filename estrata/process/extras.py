"""Optional dependencies."""

import importlib.util

from estrata.errors import EstrataError


def require(module: str, extra: str) -> None:
    """Raises an error that names the pip extra to install, if a module is missing."""
    try:
        is_installed = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise EstrataError(
            f'This needs {module}. In the estrata checkout, run: pip install ".[{extra}]"'
        )
