"""`estrata push`: the checks that a job's model passes before it goes live."""

import math
import os
from collections.abc import Mapping
from typing import Any

from estrata import storage
from serving import push
from serving.check import predict_in_clean_process
from serving.errors import ServingError
from trainer.commands import terminal
from trainer.commands.evaluate import show_comparison
from trainer.data.manifest import Prepared, read_parquet
from trainer.evaluation import scoring
from trainer.runs.folder import require_result


def _approve(job_dir: str, result: Mapping[str, Any], live: str | None, force: bool) -> None:
    export_dir = os.path.join(job_dir, result["export_dir"])
    prepared = Prepared(job_dir)
    schema = prepared.require_manifest().table
    sample = read_parquet(prepared.sample_path(final=True))
    design = scoring.design_of(sample)
    loss = schema.head.loss_metric
    outcomes = schema.head.outcomes(sample, predict_in_clean_process(export_dir, sample))
    found = design.headline(outcomes)[loss].value
    recorded = result["metrics"][loss]["value"]
    if not math.isclose(found, recorded, rel_tol=1e-3, abs_tol=1e-6):
        raise ServingError(
            f"{export_dir} is not the model that was evaluated: its {loss} is {found:g}, not "
            f"{recorded:g}."
        )
    if live is None or force:
        return
    if breaks := list(push.signature_breaks(live, export_dir)):
        raise ServingError(
            f"The model would break the clients of {live}: {'; '.join(breaks[:5])}. Add --force "
            "to push it anyway."
        )
    # A model that loses by luck of the evaluation rows is not measurably worse.
    changes = design.difference(
        scoring.outcomes_of(live, schema, sample), outcomes, beyond_these_rows=True
    )
    terminal.say(f"Compared with {live} on the same rows:")
    show_comparison(changes)
    if scoring.verdict(loss, changes[loss]) == "worse":
        raise ServingError(
            f"The model's {loss} is measurably worse than that of {live}. Add --force to push it "
            "anyway, as you might if the live model was trained on these evaluation rows."
        )


def push_job(job_dir: str, base_path: str, force: bool) -> None:
    result = require_result(job_dir)
    base_path = storage.absolute(base_path)
    export_dir = os.path.join(job_dir, result["export_dir"])
    pushed = push.push(export_dir, base_path, lambda live: _approve(job_dir, result, live, force))
    where = terminal.short_path(os.path.join(base_path, str(pushed.version)))
    terminal.say(f"Pushed to {where}" if pushed.is_new else f"{where} is this model already.")
