"""The `estrata` console script. It cannot live in `trainer`, a name that the user's may hide."""

import importlib

# At the top, so that it also acts in the workers that Dask spawns: they import the script again.
import estrata.process.own_packages  # noqa: F401


def main() -> None:
    importlib.import_module("trainer.commands.__main__").main()
