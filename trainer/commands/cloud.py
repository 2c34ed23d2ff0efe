from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option, Typer

from estrata import storage
from estrata.errors import CloudError
from estrata.formatting import number
from trainer.commands import options, terminal

app = Typer(help="Run on Vertex AI or Kubeflow.", no_args_is_help=True)

Name = Annotated[
    str | None,
    Option(help="The job's name, and its folder under cloud.output. Reuse one to resume."),
]
JobName = Annotated[str, Argument(metavar="JOB", help="The full name that submit printed.")]
Emulator = Annotated[
    str | None,
    Option(metavar="URL", help="A local stand-in for Google's APIs; it gets no credentials."),
]


def _show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        terminal.warn(f"Note: {note}")


@app.command()
def spec(
    job_file: options.JobFile,
    kind: Annotated[
        str | None,
        Option(help="custom-job, tuning-job or tfjob. By default, the job file decides."),
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", help="A file, or - for standard output.")
    ] = "-",
    name: Name = None,
    overrides: options.Overrides = None,
) -> None:
    """Write a job's specification, or convert an AI Platform config."""
    from trainer.runs.cloud import render_spec
    from trainer.runs.outputs import is_specification, require_replaceable

    text, notes = render_spec(job_file, kind, name, overrides or [])
    if output == "-":
        print(text, end="")
    else:
        require_replaceable(output, "a job's specification", is_specification)
        storage.write_bytes(output, text.encode())
    _show_notes(notes)


@app.command()
def submit(
    job_file: options.JobFile,
    name: Name = None,
    overrides: options.Overrides = None,
    upload_data: Annotated[
        bool, Option("--upload-data", help="Copy local data files to the bucket.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be sent, and send nothing.")
    ] = False,
    emulator: Emulator = None,
) -> None:
    """Start a job on Vertex AI, from a job file or an AI Platform config."""
    from trainer.runs.cloud import Submission, as_yaml
    from trainer.runs.cloud_job import load_cloud_job

    job = load_cloud_job(job_file, name, overrides or [])
    submission = Submission(job, upload_data)
    submission.check()
    _show_notes(job.notes)
    if dry_run:
        print(as_yaml([submission.spec]), end="")
        for uri in [*submission.generated, *submission.files]:
            print(f"# Would upload {uri}")
        return
    job_name = submission.send(emulator)
    terminal.say(f"Submitted {job_name}\nOutput: {submission.output}")
    terminal.say(f"Next: {terminal.command('cloud', 'status', job_name)}")


@app.command()
def status(job: JobName, emulator: Emulator = None) -> None:
    """Show a job's state. The exit code is 1 if it has failed."""
    from trainer.runs.cloud import vertex_api

    details = vertex_api().Vertex.for_job(job, emulator).status(job)
    state = details.state.name.removeprefix("JOB_STATE_").lower()
    if state in ("failed", "expired"):
        raise CloudError(f"{details.display_name} has {state}: {details.error.message}")
    terminal.say(f"{details.display_name}: {state}")
    for trial in getattr(details, "trials", []):
        settings = ", ".join(f"{p.parameter_id}={p.value}" for p in trial.parameters)
        metrics = trial.final_measurement.metrics
        measured = ", ".join(f"{m.metric_id} {number(m.value)}" for m in metrics)
        terminal.say(f"  trial {trial.id}: {measured or trial.state.name.lower()} ({settings})")


@app.command()
def cancel(job: JobName, emulator: Emulator = None) -> None:
    """Cancel a job."""
    from trainer.runs.cloud import vertex_api

    vertex_api().Vertex.for_job(job, emulator).cancel(job)
    terminal.say(f"Asked Vertex AI to cancel {job}")


@app.command()
def deploy(
    model: options.Model,
    project: Annotated[str, Option(help="The Google Cloud project.")],
    region: Annotated[str, Option(help="The region, such as us-central1.")],
    name: Annotated[str, Option(help="The name of the model and of its endpoint.")],
    image: Annotated[str, Option(help="An image built from Dockerfile.prediction.")],
    staging: Annotated[
        str, Option(metavar="gs://...", help="A folder in that region, for the model's files.")
    ],
    endpoint: Annotated[str | None, Option(help="The id of an existing endpoint to use.")] = None,
    machine_type: Annotated[str, Option(help="The machine of each replica.")] = "n1-standard-2",
    replicas: Annotated[int, Option(min=1, metavar="N", help="The number of replicas.")] = 1,
    emulator: Emulator = None,
) -> None:
    """Upload a model to Vertex AI and put it on an endpoint."""
    if not staging.startswith("gs://"):
        raise CloudError(f"--staging must be a gs:// folder, not {staging!r}.")
    from trainer.prediction.predict import find_export
    from trainer.runs.cloud import upload_model, vertex_api

    export = find_export(model)
    vertex = vertex_api().Vertex(project, region, emulator)
    artifact, target = upload_model(vertex, export, f"{staging.rstrip('/')}/{name}", image)
    terminal.say(f"Uploaded the model to {target}. Deploying takes several minutes.")
    endpoint = vertex.deploy(artifact, name, image, endpoint, machine_type, replicas)
    terminal.say(f"Serving on {endpoint}")
    terminal.say(
        "Models deployed there earlier now get no traffic, but are billed until you undeploy them."
    )
