"""The commands that take a model to production."""

import sys
from typing import Annotated

import typer

from trainer.commands.options import (
    BeamOptions,
    Columns,
    DateFormat,
    Decimal,
    Encoding,
    JobDir,
    JobFile,
    Model,
    Overrides,
    given,
    quiet_tensorflow,
)

commands = typer.Typer()
cloud = typer.Typer(help="Run on Vertex AI or Kubeflow.", no_args_is_help=True)

Name = Annotated[
    str | None,
    typer.Option(help="The job's name, and its folder under cloud.output. Reuse one to resume."),
]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="The full name that submit printed.")]
Emulator = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A local stand-in for Google's APIs; it gets no credentials."),
]


@commands.command()
def batch_predict(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, glob or folder.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="A new folder for the predictions.")
    ],
    beam_options: BeamOptions = None,
    file_format: Annotated[str, typer.Option("--format", help="csv or parquet.")] = "csv",
    columns: Columns = None,
    date_format: DateFormat = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
) -> None:
    """Predict as a Beam pipeline, for data beyond one machine."""
    quiet_tensorflow()
    from trainer.commands import terminal
    from trainer.prediction.batch import batch_predict

    options = given(columns=columns, date_format=date_format, decimal=decimal, encoding=encoding)
    files = batch_predict(model, [data], output, file_format, options, beam_options or [])
    terminal.say(f"Wrote {files:,} files to {output}")


@commands.command()
def push(
    job_dir: JobDir,
    to: Annotated[str, typer.Option(metavar="BASE_PATH", help="The folder of numbered versions.")],
    force: Annotated[
        bool, typer.Option("--force", help="Skip the comparison with the live version.")
    ] = False,
) -> None:
    """Check a job's model, and make it the next version that a server loads."""
    quiet_tensorflow()
    from trainer.commands.ship import push_job

    push_job(job_dir, to, force)


@commands.command()
def rollback(
    base_path: Annotated[
        str, typer.Argument(metavar="BASE_PATH", help="The folder of numbered versions.")
    ],
    version: Annotated[
        int | None,
        typer.Option(help="The version to restore; the one before the live one if absent."),
    ] = None,
) -> None:
    """Serve an earlier version again."""
    quiet_tensorflow()
    from serving.push import roll_back
    from trainer.commands import terminal

    terminal.say("Restored version {} as version {}".format(*roll_back(base_path, version)))


@commands.command(
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "help_option_names": [],
    }
)
def serve(context: typer.Context) -> None:
    """Serve SavedModels locally, with TF Serving's flags and protocol."""
    quiet_tensorflow()
    from serving.server.main import serve

    serve(context.args)


@cloud.command()
def spec(
    job_file: JobFile,
    kind: Annotated[
        str | None, typer.Option(help="custom-job, tuning-job or tfjob; by the job file if absent.")
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", help="A file, or - for standard output.")
    ] = "-",
    name: Name = None,
    overrides: Overrides = None,
) -> None:
    """Write a job's specification, or convert an AI Platform config."""
    from estrata import storage
    from trainer.commands.cloud import render_spec
    from trainer.runs.outputs import is_specification, require_replaceable

    text, notes = render_spec(job_file, kind, name, overrides or [])
    if output == "-":
        print(text, end="")
    else:
        require_replaceable(output, "a job's specification", is_specification)
        storage.write_bytes(output, text.encode())
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)


@cloud.command()
def submit(
    job_file: JobFile,
    name: Name = None,
    overrides: Overrides = None,
    upload_data: Annotated[
        bool, typer.Option("--upload-data", help="Copy local data files to the bucket.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be sent, and send nothing.")
    ] = False,
    emulator: Emulator = None,
) -> None:
    """Stage the package and job file, and start the job on Vertex AI."""
    from trainer.commands.cloud import submit

    submit(job_file, name, overrides or [], upload_data, dry_run, emulator)


@cloud.command()
def status(job: JobName, emulator: Emulator = None) -> None:
    """Show a job's state. The exit code is 1 if it has failed."""
    from trainer.commands.cloud import show_status

    show_status(job, emulator)


@cloud.command()
def cancel(job: JobName, emulator: Emulator = None) -> None:
    """Cancel a job."""
    from trainer.commands.cloud import cancel

    cancel(job, emulator)


@cloud.command()
def deploy(
    model: Model,
    project: Annotated[str, typer.Option(help="The Google Cloud project.")],
    region: Annotated[str, typer.Option(help="Such as us-central1.")],
    name: Annotated[str, typer.Option(help="The name of the model and of its endpoint.")],
    image: Annotated[str, typer.Option(help="An image built from Dockerfile.prediction.")],
    staging: Annotated[
        str,
        typer.Option(metavar="gs://...", help="A folder in that region, for the model's files."),
    ],
    endpoint: Annotated[str | None, typer.Option(help="The id of an endpoint to use.")] = None,
    machine_type: Annotated[str, typer.Option(help="For each replica.")] = "n1-standard-2",
    replicas: Annotated[int, typer.Option(min=1, help="How many to run.")] = 1,
    emulator: Emulator = None,
) -> None:
    """Upload a model to Vertex AI and put it on an endpoint."""
    quiet_tensorflow()
    from trainer.commands.cloud import deploy

    deploy(model, staging, project, region, name, image, endpoint, machine_type, replicas, emulator)
