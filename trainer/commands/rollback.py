from typing import Annotated

from typer import Argument, Option

from trainer.commands import terminal


def rollback(
    base_path: Annotated[
        str, Argument(metavar="BASE_PATH", help="The folder of numbered versions.")
    ],
    version: Annotated[
        int | None,
        Option(
            metavar="N", help="The version to restore. By default, the one before the live one."
        ),
    ] = None,
) -> None:
    """Serve an earlier version again."""
    from serving.push import roll_back

    terminal.say("Restored version {} as version {}".format(*roll_back(base_path, version)))
