"""Draws whole groups in Beam, from rows in any order.

Groups are summed up in buckets of a bounded size, which pass through files, since the local runner
holds a shuffle in memory. Only the groups that were drawn are then looked up among the rows.
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.data import runner
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.data.reserved import CLUSTER, ROW_ID, STRATUM
from estrata.sampling import group_strata
from estrata.sampling.group_strata import GroupStrata
from estrata.sampling.strata import Stratum
from estrata.sampling.survey import LENGTH, ORDER, Survey
from estrata.sampling.survey_strata import FittedStrata
from estrata.sampling.transform import StratifiedSample
from estrata.sums import sum_by_key

_BUCKET_ROWS = 1_000_000


@dataclasses.dataclass(frozen=True)
class GroupDraw:
    """Counts the groups in one pipeline, and adds their draw to another.

    Attributes:
        parts: The number of rows in each of the survey's Arrow files.
    """

    survey: Survey
    parts: Mapping[str, int]

    def _path(self, name: str) -> str:
        return os.path.join(self.survey.scratch, f"groups-{name}")

    def count(
        self, strata: FittedStrata, beam_arguments: Sequence[str]
    ) -> tuple[list[str], GroupStrata]:
        """Returns Arrow files that list every group once, and the groups' strata."""
        buckets = math.ceil(sum(self.parts.values()) / _BUCKET_ROWS)

        def scatter(part: str) -> Iterator[tuple[int, str]]:
            groups = group_strata.describe_groups(read_arrow(part), strata)
            numbers = groups[CLUSTER].to_numpy() % np.uint64(buckets)
            for bucket in np.unique(numbers).tolist():
                path = self._path(f"{bucket}-{os.path.basename(part)}")
                write_arrow(path, groups.filter(numbers == bucket))
                yield bucket, path

        def merge(bucket: int, paths: Iterable[str]) -> runner.Pairs:
            groups = group_strata.merge_groups(pa.Table.from_batches(map(read_arrow, paths)))
            write_arrow(path := self._path(f"{bucket}.arrow"), groups := groups.sort_by(CLUSTER))
            return [(runner.ALL, (path, group_strata.count_groups(groups)))]

        def save(_: Any, counted: Iterable[tuple[str, Any]]) -> None:
            by_path = dict(sorted(counted))
            runner.save(self._path("counts.pickle"), (list(by_path), sum_by_key(by_path.values())))

        def build(pipeline: beam.Pipeline) -> None:
            _ = (
                pipeline
                | "Scatter" >> runner.for_each(self.parts, scatter)
                | "Merge" >> runner.per_key(merge)
                | "Save" >> runner.per_key(save)
            )

        runner.run(build, beam_arguments, self.survey.scratch, len(self.parts), self.survey.paths)
        paths, counts = runner.load(self._path("counts.pickle"))
        request = self.survey.request
        return paths, GroupStrata(counts, strata.cell_names, request.size, str(request.group))

    def draw(
        self, pipeline: beam.Pipeline, paths: Sequence[str], strata: GroupStrata
    ) -> beam.PCollection:
        """Gives one batch of the drawn groups' rows: by stratum, with groups in random order."""
        sizes = {each.number: each.drawn_groups for each in strata.strata}
        drawn_path = self._path("drawn.arrow")

        def assign(path: str) -> list[pa.RecordBatch]:
            groups = read_arrow(path)
            return [pa.record_batch({CLUSTER: groups[CLUSTER], STRATUM: strata.assign(groups)})]

        def announce(drawn: pa.RecordBatch) -> runner.Pairs:
            write_arrow(drawn_path, drawn)
            return runner.keys(self.parts)

        def members(part: str, _: Any) -> runner.Pairs:
            rows, drawn = read_arrow(part), read_arrow(drawn_path)
            places = pc.index_in(rows[CLUSTER], drawn[CLUSTER])
            rows = rows.select([ROW_ID, LENGTH, CLUSTER]).append_column(ORDER, places)
            rows = rows.filter(places.is_valid())
            return [(runner.ALL, rows.append_column(STRATUM, drawn[STRATUM].take(rows[ORDER])))]

        def join(_: Any, batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
            rows = pa.concat_batches(list(batches))
            return [rows.sort_by([(ORDER, "ascending"), (ROW_ID, "ascending")]).drop_columns(ORDER)]

        seed = self.survey.request.draw_seed
        return (
            pipeline
            | "Assign" >> runner.for_each(paths, assign)
            # The floors add up to the size, so each stratum gives exactly its floor.
            | StratifiedSample(sum(sizes.values()), STRATUM, floor=sizes, row_id=CLUSTER, seed=seed)
            | "Announce" >> beam.FlatMap(lambda drawn: announce(drawn))
            | "Members" >> runner.per_key(members)
            | "Join" >> runner.per_key(join)
        )


def drawn_group_strata(strata: GroupStrata, rows: pa.Table) -> list[Stratum]:
    """Describes a sample of groups, given its rows."""
    sizes = np.bincount(rows[STRATUM].to_numpy()).tolist()
    return [dataclasses.replace(each, size=sizes[each.number]) for each in strata.strata]
