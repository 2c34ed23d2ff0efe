"""`estrata push`: the checks that a job's model passes before it goes live."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from estrata.errors import JobError, ServingError
from estrata.evaluation.comparison import Change, verdict
from estrata.evaluation.findings import NO_BETTER
from estrata.evaluation.summary import estimate_figures
from serving import push
from serving.check import predict_in_clean_process
from serving.interface import require_same_interface
from trainer.runs.finished import FinishedRun

Show = Callable[[str, Mapping[str, Any]], None]
Say = Callable[[str], None]
_FORCE = "Add --force to push it anyway."
_TOLERANCE = 1e-3  # Relative to the loss. The same job differs by less than this between machines.


def _require_evaluated_model(run: FinishedRun) -> None:
    config, export_dir = run.manifest.eval_config(), run.export_dir
    figures = estimate_figures(config, run.sample, predict_in_clean_process(export_dir, run.sample))
    loss = config.tasks[0].loss_metric
    measured = figures["metrics"][loss]["value"]
    # Backward compatibility: 0.1.0 stored no `sample_loss`, but took its metrics from the sample.
    recorded = run.result.get("sample_loss", run.result["metrics"][loss]["value"])
    if not math.isclose(measured, recorded, rel_tol=_TOLERANCE, abs_tol=1e-6):
        raise ServingError(
            f"{export_dir} is not the model that was evaluated: its {loss} is {measured:g}, not "
            f"{recorded:g}."
        )


def _require_no_worse(run: FinishedRun, live: str, show: Show, say: Say) -> None:
    try:
        comparable = run.rows_to_compare(live)
        result = run.compare(live, comparable.rows)
    except (JobError, ServingError) as error:
        raise ServingError(f"The model cannot be compared with {live}: {error} {_FORCE}") from None
    show(f"Compared with {live}", result)
    changes = {name: Change(**change) for name, change in result["changes"].items()}
    say(comparable.note)
    loss = run.manifest.table.eval_task.loss_metric
    is_rounding = changes[loss].value <= _TOLERANCE * run.result["metrics"][loss]["value"]
    if is_rounding or verdict(loss, changes[loss]) != "worse":
        return
    if comparable.is_fair:
        raise ServingError(f"The model's {loss} is measurably worse than that of {live}. {_FORCE}")
    raise ServingError(
        f"The model's {loss} is higher than that of {live}, but on rows which that one may have "
        f"trained on. Compare them on new rows, with `estrata evaluate --data --against`. {_FORCE}"
    )


def push_job(
    job_dir: str, base_path: str, force: bool, allow_signature_change: bool, show: Show, say: Say
) -> push.PushResult:
    """Pushes a job's export if it passes the checks.

    `show(title, changes)` prints the comparison with the live version, even if the push is refused.
    """

    def approve(live: str | None) -> None:
        _require_evaluated_model(run)
        if live and not allow_signature_change:
            require_same_interface(live, run.export_dir)
        if force:
            return
        if live:
            _require_no_worse(run, live, show, say)
        for finding in run.result.get("findings", []):
            if finding["kind"] == NO_BETTER:
                raise ServingError(f"{finding['message']} {_FORCE}")

    run = FinishedRun(job_dir)
    return push.push(run.export_dir, base_path, approve)
