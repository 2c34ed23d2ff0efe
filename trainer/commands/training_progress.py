"""Shows the progress that a job's roles record in its folder."""

import contextlib

from estrata import progress
from estrata.evaluation.metrics import METRICS
from estrata.formatting import number
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.coordination.presence import Timing
from trainer.commands import terminal


def _latest_evaluation(ledger: Ledger) -> str:
    for step in ledger.evaluated_steps()[-1:]:
        metrics = ledger.evaluation(step) or {}
        for name in METRICS:
            if name in metrics:
                return f"  {name} {number(metrics[name])} at {step:,}"
    return ""


def show_training(ledger: Ledger) -> contextlib.AbstractContextManager[None]:
    """Shows progress while the roles run, and leaves its last line on the screen."""
    from_earlier_run = ledger.progress()

    def get_status() -> progress.Status | None:
        record = ledger.progress()
        if record is None or record == from_earlier_run:
            return None
        step, steps, speed = record["step"], record["steps"], record["rows_per_second"]
        rows_left = max(steps - step, 0) * record["batch_size"]
        line = f"{step / steps:4.0%}  step {step:,}  {speed:,.0f} rows/s  "
        line += progress.time_left(rows_left / max(speed, 1))
        return line + _latest_evaluation(ledger), step / steps

    interval = Timing.for_folder(ledger.model_dir).poll
    return progress.display(get_status, terminal.console, interval, keep_last=True)
