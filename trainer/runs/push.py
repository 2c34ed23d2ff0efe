"""`estrata push`: the checks of quality that a model passes before it goes live."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estrata.errors import EstrataError, ServingError
from estrata.evaluation import gate
from estrata.evaluation.evaluate import Evaluation
from estrata.evaluation.findings import NO_BETTER
from estrata.evaluation.summary import estimate_figures
from estrata.formatting import short_path
from estrata.lifecycle import recorded_metrics
from estrata.prediction.saved_model import read_record
from serving import push
from serving.check import predict_in_clean_process
from serving.interface import require_same_interface
from trainer.runs.finished import FinishedRun

_FORCE = "Add --force to push it anyway."
_TOLERANCE = 1e-3  # Relative to the loss. The same job differs by less than this between machines.
_SHOWN_REASONS = 10


def _refuse(summary: str, reasons: Sequence[str], advice: str = "") -> None:
    """Raises if there is any reason."""
    if reasons:
        lines = [f"  {reason.rstrip('.')}" for reason in reasons[:_SHOWN_REASONS]]
        if len(reasons) > _SHOWN_REASONS:
            lines.append(f"  and {len(reasons) - _SHOWN_REASONS:,} more")
        raise ServingError("\n".join([f"{summary}:", *lines, f"{advice} {_FORCE}".strip()]))


def _incomparable(live: str, cause: object) -> ServingError:
    return ServingError(f"The model cannot be compared with {short_path(live)}: {cause} {_FORCE}")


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


def _recorded(
    model: str, read: Callable[[str], recorded_metrics.Evaluations]
) -> recorded_metrics.Evaluations:
    record = read_record(model)
    return {"": record.get("metrics", {})} if record else read(model)


@dataclasses.dataclass(frozen=True)
class Gate:
    """Judges a model against the live version and the requirements, and raises to refuse it.

    `show(title, result)` prints a comparison, even if the push is then refused.
    """

    requirements: Sequence[gate.Requirement]
    show: Callable[[str, Mapping[str, Any]], None]
    say: Callable[[str], None]

    def _require(self, misses: Sequence[str]) -> None:
        _refuse("The model misses a requirement", misses)
        if self.requirements:
            self.say(f"It meets {', '.join(map(str, self.requirements))}.")

    def _say_uncompared(self, why: str = "no version is live yet.") -> None:
        self.say(f"Quality was not compared: {why}")

    def judge_on_rows(self, evaluate: Callable[[str | None], Evaluation], live: str | None) -> None:
        """`evaluate(against)` measures the model on labelled rows, and compares it with another."""
        try:
            evaluation = evaluate(live)
        except EstrataError as error:
            if not live:
                raise
            evaluate(None)  # Raises, if the fault lies with the rows or with the new model.
            raise _incomparable(live, error) from None
        config, result = evaluation.config, evaluation.result
        if not live:
            self._say_uncompared()
        elif result["too_small"]:
            raise _incomparable(live, "there are too few rows to judge.")
        else:
            self.show(f"Compared with {short_path(live)}", result)
            worse = gate.regressions(config, result)
            _refuse(f"The model is measurably worse than {short_path(live)}", worse)
        self._require(gate.missed(self.requirements, result, [task.name for task in config.tasks]))

    def judge_by_records(self, model: str, live: str | None) -> None:
        """Uses the metrics that were recorded when each model was trained."""
        ours = _recorded(model, recorded_metrics.find)
        if live:
            self._compare_records(ours, live)
        else:
            self._say_uncompared()
        values = {
            f"{evaluation}/{name}".lstrip("/"): value
            for evaluation, metrics in ours.items()
            for name, value in metrics.items()
        }
        misses = [miss for each in self.requirements for miss in each.misses(values)]
        if misses and not values:
            raise ServingError("--require needs --data: the model has no recorded metrics.")
        self._require(misses)

    def _compare_records(self, ours: recorded_metrics.Evaluations, live: str) -> None:
        # The live version's folder may lie in a model_dir, whose logs are of a later run.
        theirs, name = _recorded(live, recorded_metrics.read), short_path(live)
        pairs = [(theirs[each], ours[each]) for each in ours if each in theirs]
        if len(ours) == len(theirs) == 1:  # The evaluation may have been renamed.
            pairs = list(zip(theirs.values(), ours.values(), strict=True))
        if not (changes := [change for pair in pairs for change in gate.recorded_changes(*pair)]):
            why = f"{name if ours else 'the model'} has no recorded metrics"
            why = "the two runs recorded no loss in common" if ours and theirs else why
            self._say_uncompared(f"{why}. Add --data and --label to compare them.")
            return
        _refuse(
            f"By the metrics recorded in training, the model is clearly worse than {name}",
            [str(change) for change in changes if change.is_worse],
            "If the two runs were evaluated differently, compare them with --data and --label.",
        )
        self.say(f"Compared the recorded metrics with {name}: {'; '.join(map(str, changes))}.")

    def judge_job(self, run: FinishedRun, live: str | None) -> None:
        """Uses those of the job's evaluation rows that neither model trained on."""
        if live:
            self._compare_job(run, live)
        else:
            self._say_uncompared()
        self._require(gate.missed(self.requirements, run.result, run.result["labels"]))
        for finding in run.result.get("findings", []):
            if finding["kind"] == NO_BETTER:
                raise ServingError(f"{finding['message']} {_FORCE}")

    def _compare_job(self, run: FinishedRun, live: str) -> None:
        try:
            comparable = run.rows_to_compare(live)
            result = run.compare(live, comparable.rows)
        except EstrataError as error:
            raise _incomparable(live, error) from None
        self.show(f"Compared with {short_path(live)}", result)
        self.say(comparable.note)
        worse = gate.regressions(run.manifest.eval_config(), result)
        if comparable.is_fair:
            _refuse(f"The model is measurably worse than {short_path(live)}", worse)
        _refuse(
            f"The model does worse than {short_path(live)}, but on rows which that one may have "
            "trained on",
            worse,
            "Compare them on new rows, with `estrata push --export --data`.",
        )


def push_job(
    job_dir: str, base_path: str, allow_signature_change: bool, quality: Gate | None
) -> push.PushResult:
    """Pushes a job's export if it passes the checks. With no `quality`, a worse one passes too."""

    def approve(live: str | None) -> None:
        _require_evaluated_model(run)
        if live and not allow_signature_change:
            require_same_interface(live, run.export_dir)
        if quality:
            quality.judge_job(run, live)

    run = FinishedRun(job_dir)
    for requirement in quality.requirements if quality else ():
        requirement.check_name(run.result["labels"])
    return push.push(run.export_dir, base_path, approve)
