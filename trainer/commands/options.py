"""Options that several commands take."""

import logging
import os
from typing import Annotated, Any

import typer

JobFile = Annotated[
    str, typer.Argument(metavar="JOB_FILE", help="The job file; `estrata init` writes one.")
]
Model = Annotated[
    str,
    typer.Argument(metavar="SAVED_MODEL", help="An export, a folder of versions, or a job folder."),
]
JobDir = Annotated[
    str,
    typer.Option("--job-dir", metavar="DIR", help="The folder that holds everything about a run."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.epochs=5."),
]
Workers = Annotated[int, typer.Option(min=0, help="Trainers besides the chief.")]
Ps = Annotated[
    int, typer.Option(min=0, help="Parameter servers. Without any, workers use all-reduce.")
]
Restart = Annotated[
    bool, typer.Option("--restart", help="Discard the run that the job folder holds.")
]
BeamOptions = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- BEAM_OPTIONS]", help="Options for Beam, after --."),
]
Data = Annotated[list[str], typer.Argument(metavar="DATA", help="Files, globs or folders.")]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="Column names, for a file with no header.")
]
DateFormat = Annotated[
    str | None, typer.Option(help="Such as %d/%m/%Y, where dates are ambiguous.")
]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, where it is ambiguous.")]
Encoding = Annotated[str | None, typer.Option(help="The text encoding, if it is not UTF-8.")]


def given(**options: Any) -> dict[str, Any]:
    if options.get("columns"):
        options["columns"] = [name.strip() for name in options["columns"].split(",")]
    return {name: value for name, value in options.items() if value}


def quiet_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)


EngineName = Annotated[
    str, typer.Option("--engine", metavar="local|spark|ray", help="What places the roles.")
]
Address = Annotated[
    str | None,
    typer.Option(help="The Spark master or Ray cluster; a local one is started if absent."),
]
