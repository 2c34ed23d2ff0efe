"""The `estrata` console script. It is not in `trainer`, which a user's package may shadow."""

import importlib

# At the top, so that it also runs in the workers that Dask spawns, which import this script.
import estrata.process.own_packages  # noqa: F401


def main() -> None:
    importlib.import_module("trainer.commands.__main__").main()
