"""Options that several commands take."""

import csv
import itertools
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from estrata import storage
from estrata.errors import JobError

JobFile = Annotated[
    str, Argument(metavar="JOB_FILE", help="The job file; `estrata init` writes one.")
]
Model = Annotated[
    str, Argument(metavar="SAVED_MODEL", help="An export, a folder of versions, or a job folder.")
]
Signature = Annotated[
    str | None, Option(metavar="NAME", help="The signature to call. By default, serving_default.")
]
JobDir = Annotated[
    str, Option("--job-dir", metavar="DIR", help="The folder that holds everything about a run.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.epochs=5."),
]
Workers = Annotated[int, Option(min=0, metavar="N", help="Workers, besides the chief.")]
Ps = Annotated[
    int, Option(min=0, metavar="N", help="Parameter servers. With none, workers use all-reduce.")
]
EngineName = Annotated[
    str, Option("--engine", metavar="local|spark|ray", help="Where to run the roles.")
]
Address = Annotated[
    str | None,
    Option(metavar="URL", help="The Spark master or Ray cluster. By default, a local one starts."),
]
Restart = Annotated[bool, Option("--restart", help="Discard the run that the job folder holds.")]
BeamOptions = Annotated[
    list[str] | None, Argument(metavar="[-- BEAM_OPTIONS]", help="Options for Beam, after --.")
]
Data = Annotated[list[str], Argument(metavar="DATA", help="Files, globs or folders.")]
Columns = Annotated[
    str | None, Option(metavar="A,B,C", help="Column names, for a file with no header.")
]
DateFormat = Annotated[
    str | None, Option(metavar="FORMAT", help="The format of ambiguous dates, such as %d/%m/%Y.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="The decimal mark of ambiguous numbers.")
]
Missing = Annotated[
    list[str] | None, Option(metavar="TEXT", help="Extra text to read as a missing value.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The text encoding, if it is not UTF-8.")
]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        metavar="COLUMN[=OUTPUT]",
        help="A label, and if need be the output that predicts it. Repeat it for several.",
    ),
]
Slices = Annotated[
    list[str] | None,
    Option(
        "--slice",
        metavar="COLUMN[,COLUMN]",
        help="Measure each value of a column, or each pair of two columns' values. Repeatable.",
    ),
]
Group = Annotated[
    str | None, Option(metavar="COLUMN", help="Rank within this column's groups, such as users.")
]
Weight = Annotated[str | None, Option(metavar="COLUMN", help="How much each row counts.")]
Task = Annotated[
    str | None,
    Option(metavar="classification|regression", help="The task, if the labels do not show it."),
]
Reference = Annotated[
    list[str] | None,
    Option(metavar="FILES", help="The training files, to measure drift against."),
]
LabelMap = Annotated[
    str | None, Option(metavar="JSON", help="Map label values to the model's classes.")
]


class Command(TyperCommand):
    """Rejects a repeated single-value option, of which Click would silently keep the last."""

    def _with_each_reference(self, ctx: Any, args: list[str]) -> list[str]:
        """The shell expands `--reference train-*` into words, which would pass for new data."""
        if "--reference" not in args:
            return args
        start = args.index("--reference")
        earlier = self.make_parser(ctx).parse_args(args[:start])[0]
        arguments = [each for each in self.params if not isinstance(each, TyperOption)]
        if not all(earlier.get(each.name) for each in arguments):  # They are still to come.
            return args
        spread, follows_reference = args[:start], False
        for word in args[start:]:
            if word.startswith("-"):
                follows_reference = word == "--reference"
            elif follows_reference and spread[-1] != "--reference":
                spread.append("--reference")
            spread.append(word)
        return spread

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._with_each_reference(ctx, args)
        *_, in_order = self.make_parser(ctx).parse_args(list(args))
        for option in in_order:
            is_single = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if is_single and in_order.count(option) > 1:
                ctx.fail(f"{max(option.opts, key=len)} takes one value. Give it once.")
        return super().parse_args(ctx, args)


def given(**options: Any) -> dict[str, Any]:
    """Drops the options that the user left unset."""
    return {name: value for name, value in options.items() if value}


def read_options(
    columns: str | None, date_format: str | None, decimal: str | None, encoding: str | None
) -> dict[str, Any]:
    """Checks the flags that say how to read files, and returns them as `ReadOptions` fields."""
    from pydantic import ValidationError

    from estrata.data.options import ReadOptions

    names = [name.strip() for name in columns.split(",")] if columns else []
    fields = given(columns=names, date_format=date_format, decimal=decimal, encoding=encoding)
    try:
        ReadOptions(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        raise JobError(f"--{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None
    return fields


def label_map(text: str | None) -> dict[str, str]:
    import pydantic

    try:
        return pydantic.TypeAdapter(dict[str, str]).validate_json(text or "{}")
    except pydantic.ValidationError:
        raise JobError(f'--label-map takes JSON such as {{"yes.": "yes"}}, not {text!r}.') from None


def crossed(slices: list[str] | None) -> list[tuple[str, ...]]:
    """Splits each `--slice` at its commas. A name that holds a comma is quoted, as in CSV."""
    return [tuple(columns) for columns in csv.reader(slices or (), skipinitialspace=True)]


def split_beam_options(words: list[str] | None) -> tuple[list[str], list[str]]:
    """Splits a command's arguments into its own, and the Beam options that follow `--`."""
    own = list(itertools.takewhile(lambda word: not word.startswith("-"), words or ()))
    return own, (words or [])[len(own) :]


def model_and_files(words: list[str], data: list[str]) -> tuple[str, list[str]]:
    """Finds the model among the words into which the shell may have expanded `--data *.csv`."""
    is_last = storage.is_folder(words[-1]) and not storage.is_folder(words[0])
    model, *more_files = words[-1:] + words[:-1] if is_last else words
    return model, [*data, *more_files]
