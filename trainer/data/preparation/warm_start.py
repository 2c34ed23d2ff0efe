"""The schema, split and statistics that a warm start keeps, because its weights depend on them.

Vocabularies only grow at their ends, so every value keeps its id.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from estrata.columns import cells, personal_data
from estrata.columns.column import NUMBERS
from estrata.columns.kinds import Column, hashed_vocabulary
from estrata.columns.limits import MAX_VOCABULARY
from estrata.columns.statistics import Statistics
from estrata.errors import JobError
from estrata.formatting import first_few
from trainer.data.manifest import Manifest, SplitRule
from trainer.data.schema import Schema
from trainer.settings import Job, SplitBy


class CannotContinueError(JobError):
    """A job cannot continue the run in `model.warm_start`. The argument is the reason."""

    def __str__(self) -> str:
        return f"model.warm_start: that run cannot be continued, since {self.args[0]}"


def _names(columns: tuple[Column, ...]) -> list[str]:
    return [column.name for column in columns]


def _extend_vocabulary(
    column: Column, known: tuple[str, ...], found: tuple[str, ...]
) -> tuple[str, ...]:
    """Appends new values. Another spelling of a known value, such as in capitals, is not new."""

    def folded(values: tuple[str, ...]) -> list[str]:
        return cells.fold_text(pa.array(values, pa.string()), not column.is_id)

    known = hashed_vocabulary(column, known)  # Release 0.2.0 hashed none.
    taken = set(folded(known))
    more = [value for value, fold in zip(found, folded(found), strict=True) if fold not in taken]
    return (*known, *more[: max(MAX_VOCABULARY - len(known), 0)])


def _round_card_numbers(schema: Schema, before: Statistics, fitted: Statistics) -> Statistics:
    """Rounds the earlier knots of any column that holds card numbers, in the old rows or new."""
    quantities, rounded = list(before.quantities), list(before.float32_columns)
    for index, column in enumerate(schema.in_form(NUMBERS)):
        if not column.is_amount or column.name in rounded:
            continue
        # Numbers this large are rounded only if they are card numbers.
        has_cards = column.name in fitted.float32_columns
        has_cards &= fitted.quantities[index].knots[-1] > 2**24
        if has_cards or personal_data.are_cards(np.array(quantities[index].knots)).any():
            quantities[index] = quantities[index].rounded()
            rounded.append(column.name)
    changed = {"quantities": tuple(quantities), "float32_columns": tuple(rounded)}
    return before.model_copy(update=changed)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Each method adapts one result of preparation to the earlier run, or raises if it cannot."""

    earlier: Manifest
    earlier_job: Job

    def adapt_job(self, job: Job) -> Job:
        """Fills in the earlier task and split, which would otherwise be inferred."""
        table, data, split = self.earlier.table, job.data, self.earlier.split
        if job.stated_task not in (None, table.task):
            raise CannotContinueError(f"its task is {table.task}, not {job.stated_task}.")
        if list(data.label) != _names(table.labels):
            raise CannotContinueError(
                f"it predicts {_names(table.labels)}, not {list(data.label)}."
            )
        if split and not data.split:
            data = data.model_copy(update={"split": SplitBy.model_validate(split.setting)})
        return job.model_copy(update={"task": table.task, "data": data})

    def adapt_features(self, job: Job, inferred: Schema) -> Schema:
        """Gives the features their earlier order and kinds."""
        table, own = self.earlier.table, {column.name: column for column in inferred.features}
        if absent := [repr(name) for name in _names(table.features) if name not in own]:
            raise CannotContinueError(f"it reads {first_few(absent)}, and this job does not.")
        if added := [repr(name) for name in own if name not in _names(table.features)]:
            raise CannotContinueError(
                f"it has no weights for {first_few(added)}. List new columns in data.ignore, or "
                "train afresh."
            )
        features = []
        for before in table.features:
            now = own[before.name]
            if before.name not in {*job.data.kinds, *job.data.shapes}:
                now = now.keep_kind_of(before)
            for what in ("kind", "shape", "unit"):
                if (was := getattr(before, what)) != getattr(now, what):
                    raise CannotContinueError(
                        f"the {what} of {before.name!r} was {was!r} and is now "
                        f"{getattr(now, what)!r}."
                    )
            kept = before.model_dump(include={"is_id", "has_placeholders"})
            features.append(now.model_copy(update=kept))
        return inferred.model_copy(update={"features": tuple(features)})

    def adapt_classes(self, schema: Schema) -> Schema:
        """Restores the earlier classes. `schema` must have every class of the new rows."""
        table = self.earlier.table
        if added := [repr(name) for name in schema.classes if name not in table.classes]:
            raise CannotContinueError(f"it has no output for the class {first_few(added)}.")
        return schema.model_copy(update={"classes": table.classes})

    def adapt_split(self, job: Job, chosen: SplitRule) -> SplitRule:
        """If the rule is unchanged, keeps its seed and cut, so no trained row is held out."""
        before = self.earlier.split
        if not before or before.setting != chosen.setting:
            return chosen
        kept = {"seed", "repeats_are_natural", "common_rows"}
        if before.cut is not None and chosen.cut is not None:
            if not chosen.time:
                keeps_cut = job.data.eval_fraction == self.earlier_job.data.eval_fraction
            else:
                keeps_cut = chosen.cut < before.cut and not (job.data.split or SplitBy()).start
            if keeps_cut:
                kept |= {"cut", "start"}
        return chosen.model_copy(update={name: getattr(before, name) for name in kept})

    def adapt_statistics(self, schema: Schema, fitted: Statistics) -> Statistics:
        before = _round_card_numbers(schema, self.earlier.statistics, fitted)
        kept = ("label_mean", "label_scale", "quantities", "float32_columns", "arrays")
        vocabularies = {
            c.name: _extend_vocabulary(c, before.vocabularies[c.name], fitted.vocabularies[c.name])
            for c in schema.named(list(before.vocabularies))
        }
        own = {"vocabularies": vocabularies, "own_label_mean": fitted.label_mean}
        return fitted.model_copy(update={name: getattr(before, name) for name in kept} | own)
