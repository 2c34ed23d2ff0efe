import tempfile
from typing import Annotated

from typer import Argument, Option

from estrata import storage
from estrata.errors import EstrataError
from estrata.formatting import short_path
from estrata.process.program import split_command
from trainer.commands import options
from trainer.commands.terminal import say


def _under_estrata(command: list[str], tf1: bool) -> list[str]:
    """Turns `python ARGS` into `python -m estrata ARGS`."""
    python, program = split_command(command)
    if tf1 and not program:
        raise EstrataError(
            "--tf1 needs a command that is `python ...`. Where yours starts Python, have it run "
            "`python -m estrata --tf1` instead."
        )
    if not program:
        say(
            "The command is not `python ...`, so a stock train_and_evaluate is swapped only where "
            "it runs `python -m estrata` itself."
        )
        return command
    return [*python, "-m", "estrata", *(["--tf1"] if tf1 else []), *program]


def launch(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND", help="Such as: python my_script.py")
    ],
    workers: options.Workers = 0,
    ps: options.Ps = 0,
    engine: options.EngineName = "local",
    address: options.Address = None,
    evaluator: Annotated[
        bool, Option(help="Start an evaluator. Without one, the chief evaluates.")
    ] = True,
    log_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="The folder for the roles' logs. By default, a temporary one."),
    ] = None,
    max_restarts: Annotated[
        int, Option(min=0, metavar="N", help="How many times to restart a killed role.")
    ] = 3,
    swap: Annotated[
        bool, Option(help="Replace tf.estimator.train_and_evaluate with estrata's.")
    ] = True,
    tf1: Annotated[bool, Option("--tf1", help="Give the script TensorFlow 1's API.")] = False,
) -> None:
    """Run your own script on a cluster. Each role runs it, unedited, with TF_CONFIG set."""
    from estrata.engines import Engine
    from estrata.engines.layout import Layout
    from estrata.engines.work import Listener, Work

    if tf1 and not swap:
        raise EstrataError("--no-swap runs the command as it is, so it cannot have --tf1.")
    if swap:
        command = _under_estrata(command, tf1)
    layout = Layout(workers, ps, evaluator)
    launcher = Engine(engine, address)
    launcher.check()
    logs = storage.absolute(log_dir or tempfile.mkdtemp(prefix="estrata-"))
    say(f"Starting {', '.join(map(str, layout.roles))}; logs are in {short_path(logs)}")
    work = Work(command, layout, logs, max_restarts)
    launcher.launch(work, Listener(on_event=say, on_chief_output=say))
    say("Every role has finished.")
