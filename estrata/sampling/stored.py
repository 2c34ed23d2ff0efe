"""Reads the design of a sample that `estrata sample` wrote. It needs no TensorFlow."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from estrata import storage
from estrata.errors import EstrataError, ModelError
from estrata.sampling import staleness
from estrata.sampling.sample_files import FORMAT, MANIFEST, has_record_name
from estrata.sampling.strata import SampleFile, Stratum


class NoSampleError(EstrataError):
    pass


class WeightedFile(NamedTuple):
    """A file of drawn records, with the stratum and the weight that all of them have."""

    path: str
    rows: int
    stratum: int
    weight: float


class StoredSample:
    """The files, strata and weights of a sample's folder.

    Args:
        folder: A local path, or one in a bucket.

    Attributes:
        rows: The number of rows in the full evaluation set.
        size: The number of rows that were drawn.
        files: The files of drawn records, with their strata and weights.
        filenames: Their paths.
        group: The column whose groups were drawn whole, or None if single rows were drawn.

    Example:
        for file in StoredSample("sample").files:
            total += file.weight * pd.read_csv(file.path)["fare"].sum()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = storage.absolute(os.fspath(folder))
        stored = self._manifest = storage.read_json(os.path.join(self.folder, MANIFEST))
        try:
            if stored["strata"] and stored["format"] > FORMAT:
                raise ModelError(f"{self.folder} was written by a newer estrata; upgrade.")
            self.strata = [Stratum.from_json(each, self.folder) for each in stored["strata"]]
            # The same few rows, in one file and then in several, to find batch-dependent metrics.
            self.probe = [SampleFile.from_json(each, self.folder) for each in stored["probe"]]
        except (TypeError, KeyError):
            raise NoSampleError(
                f"{self.folder} holds no sample. `estrata sample DATA -o DIR` draws one."
            ) from None
        self.group: str | None = stored.get("group")
        self.parts = [part for stratum in self.strata for part in stratum.files]
        self.files = [
            WeightedFile(part.path, part.rows, number, stratum.weight)
            for number, stratum in enumerate(self.strata)
            for part in stratum.files
        ]
        self.rows = sum(stratum.rows for stratum in self.strata)
        self.size = sum(part.rows for part in self.parts)
        self.filenames = [part.path for part in self.parts]

    @staticmethod
    def find(paths: Sequence[str]) -> "StoredSample | None":
        """Returns the sample that the paths make up, or None if they are ordinary data.

        Args:
            paths: A sample's folder, or all its files. A glob must be expanded already.

        Raises:
            ModelError: If they are a sample's records that cannot be weighted.

        Example:
            StoredSample.find(glob.glob("sample/*.csv"))
        """
        paths = [storage.absolute(path).rstrip("/") for path in paths]
        records = [path for path in paths if has_record_name(path)]
        if not records:
            if len(paths) == 1 and storage.is_folder(paths[0]):
                names = storage.list_folder(paths[0])
                if files := [os.path.join(paths[0], x) for x in names if has_record_name(x)]:
                    return StoredSample.find(files)
            return None
        folder = os.path.dirname(records[0])
        if not storage.exists(manifest := os.path.join(folder, MANIFEST)):
            raise ModelError(
                f"{folder} holds a sample's files, but no {MANIFEST} with their weights, so their "
                "metrics would be biased. Copy the sample's whole folder or, if the draw was cut "
                "short, run `estrata sample` again."
            )
        sample = StoredSample(folder)
        extras = {manifest, os.path.join(folder, "probe"), *(part.path for part in sample.probe)}
        if differing := sorted((set(paths) - extras) ^ set(sample.filenames)):
            fault = "is missing" if differing[0] in sample.filenames else "is no part of it"
            raise ModelError(
                f"The sample in {folder} can be weighted only whole and alone, but {differing[0]} "
                f"{fault}."
            )
        return sample

    def check_data(self, warn: Callable[[str], None]) -> None:
        """Raises if the data has changed since the draw. Calls `warn` if it cannot be reached."""
        if not self._manifest.get("data"):
            return
        changes = staleness.changes(os.path.join(self.folder, MANIFEST), self._manifest)
        if changes is None:
            warn(
                f"The data of the sample in {self.folder} cannot be reached from here, so the "
                "metrics are those of the data as it was when the sample was drawn."
            )
        elif changes:
            more = f", and {len(changes) - 1:,} more files differ" if changes[1:] else ""
            raise ModelError(
                f"The sample in {self.folder} is older than its data: {changes[0]}{more}. Its "
                "metrics would be those of the old data. Run `estrata sample` again."
            )
