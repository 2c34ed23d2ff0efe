"""Finds the evaluation rows of a job that another export is known not to have trained on.

An export records its split rule but no rows, so the rule is applied to these rows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.data.reserved import UNIT
from trainer.data.manifest import Manifest, SplitRule
from trainer.data.schema import Schema
from trainer.data.splitting.splitter import LocatedRows, Splitter, has_value, uniform_hashes

_MIN_ROWS = 30


class ComparableRows(NamedTuple):
    """The rows to compare two models on. If not `is_fair`, they may flatter the other one."""

    rows: pa.Table
    is_fair: bool
    note: str


def split_record(split: SplitRule) -> dict[str, Any]:
    """The rule as an export stores it, without the row hashes and notes, which reveal data."""
    kept = split.model_dump(mode="json", exclude={"common_rows", "notes"})
    return kept | {"has_common_rows": bool(split.common_rows)}


def _kinds(schema: Schema, names: list[str] | None = None) -> set[tuple[str, str]]:
    columns = schema.named(names) if names else (*schema.features, *schema.labels)
    return {(column.name, str(column.arrow_type)) for column in columns}


def _has_own_files(manifest: Manifest, record: Mapping[str, Any]) -> bool:
    """Whether the job has evaluation files, of which the export trained on none."""
    trained = {(file["size"], file["digest"]) for file in record["data"]["train"]}
    given = {(source.size, source.digest) for source in manifest.sources["eval"]}
    return bool(given) and not given & trained


def unseen_rows(manifest: Manifest, rows: pa.Table, record: Mapping[str, Any]) -> NDArray[np.bool_]:
    """A mask of the rows that the export with this `record` certainly did not train on."""
    runs = [record, *({**record, **earlier} for earlier in record.get("continues", ()))]
    return np.all([_unseen_in_run(manifest, rows, run) for run in runs], 0)


def _unseen_in_run(
    manifest: Manifest, rows: pa.Table, record: Mapping[str, Any]
) -> NDArray[np.bool_]:
    none = np.zeros(rows.num_rows, bool)
    if _has_own_files(manifest, record):
        return ~none
    written = dict(record.get("split") or {})
    has_common_rows = written.pop("has_common_rows", False)
    if written.get("cut") is None:
        return none
    theirs, ours = SplitRule.model_validate(written), manifest.split
    schema = Schema.model_validate(record["schema"])
    splitter = Splitter(schema, theirs)
    needed = _kinds(schema, [theirs.column] if theirs.column else None)
    if not needed <= {(column.name, str(column.arrow_type)) for column in manifest.table.columns}:
        return none
    if ours and theirs.rule == ours.rule == "random" and needed == _kinds(manifest.table):
        # A unit's hash includes a repeated row's location in its file, which is not kept here.
        is_alike = theirs.repeats_are_natural == ours.repeats_are_natural
        if is_alike and has_common_rows == bool(ours.common_rows):
            return splitter.is_held_out(uniform_hashes(rows[UNIT].to_numpy(), theirs.seed))
    if not theirs.column and (theirs.repeats_are_natural or has_common_rows):
        return none
    is_known = has_value(rows[theirs.column]) if theirs.column else ~none
    located = LocatedRows(rows, np.zeros(rows.num_rows, np.uint64)).filter(is_known)
    is_known = is_known.copy()
    is_known[is_known] = splitter.is_held_out(splitter.ranks(located))
    return is_known


def comparable_rows(
    manifest: Manifest, rows: pa.Table, record: Mapping[str, Any]
) -> ComparableRows:
    unseen = rows.filter(unseen_rows(manifest, rows, record))
    count, total = unseen.num_rows, rows.num_rows
    if count == total:
        note = f"Neither model trained on these {total:,} rows"
        if _has_own_files(manifest, record):  # An export records only whole files.
            note += ", unless they were copied from a training file"
        return ComparableRows(rows, True, f"{note}.")
    if count >= _MIN_ROWS:
        note = f"Neither model trained on these {count:,} rows; {total - count:,} are left out."
        return ComparableRows(unseen, True, note)
    found = f"only {count}" if count else "no"
    note = (
        f"There are {found} rows that neither model trained on, as far as their records show. All "
        f"{total:,} sampled rows are used, which may flatter the other model."
    )
    return ComparableRows(rows, False, note)
