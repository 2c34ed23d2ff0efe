"""The `estrata` command. Subcommands import lazily, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

import estrata
from estrata import errors, progress
from estrata.errors import USER_ERRORS, InterruptedJobError
from estrata.formatting import printable
from estrata.logging import quiet
from estrata.process import startup
from trainer.commands import cloud, options
from trainer.commands.drift import drift
from trainer.commands.evaluate import evaluate
from trainer.commands.explain import explain
from trainer.commands.init import init
from trainer.commands.launch import launch
from trainer.commands.predict import batch_predict, predict
from trainer.commands.push import push, rollback, serve
from trainer.commands.run import prepare, run, search
from trainer.commands.sample import sample

_OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

app = typer.Typer(
    help="Train, evaluate and ship TensorFlow Estimator models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in init, run, launch, prepare, evaluate, predict, search, batch_predict, push, rollback:
    app.command()(command)
app.command()(drift)
app.command()(explain)
app.command()(sample)
app.command(context_settings=_OWN_FLAGS)(serve)  # The server parses TF Serving's flags itself.
app.add_typer(cloud.app, name="cloud")
for registered in (*app.registered_commands, *cloud.app.registered_commands):
    registered.cls = options.Command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"estrata {estrata.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    # Keep native logs on for these two, since the roles that they start inherit the setting.
    starts_roles = context.invoked_subcommand in ("run", "launch")
    context.with_resource(quiet(native=not starts_roles))


def main() -> None:
    startup.collect_garbage_less()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the terminal's encoding lacks, instead of failing.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with progress.shown():
            app(prog_name="estrata")
    except InterruptedJobError as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except USER_ERRORS as error:
        print(f"Error: {printable(errors.explain(error))}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
