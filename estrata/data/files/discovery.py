"""Expands paths, globs and folders into files, and detects the format of each."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterable

from estrata import storage
from estrata.data.files.avro import Avro
from estrata.data.files.columnar import ORC, Feather
from estrata.data.files.delimited import Delimited
from estrata.data.files.formats import CopyableFormat, Format
from estrata.data.files.gridded import NumpyArchive, XarrayFile
from estrata.data.files.json_records import JsonArray, JsonLines
from estrata.data.files.magic_bytes import Content, read_head
from estrata.data.files.parquet import Parquet
from estrata.data.files.remote import ListedPath, for_each_file, listed_under
from estrata.data.files.tfrecord import SerializedRecords, TFRecord
from estrata.data.options import ReadOptions
from estrata.errors import DataError

_FORMATS: dict[str, type[Format]] = {
    **dict.fromkeys(("csv", "tsv", "tab"), Delimited),
    **dict.fromkeys(("parquet", "pq"), Parquet),
    **dict.fromkeys(("jsonl", "ndjson", "json"), JsonLines),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfr"), TFRecord),
    **dict.fromkeys(("zarr", "nc", "nc4"), XarrayFile),
    **dict.fromkeys(("feather", "arrow"), Feather),
    "avro": Avro,
    "orc": ORC,
    "npz": NumpyArchive,
}
_BINARY_FORMATS = {cls.__name__: cls for cls in (Parquet, Avro, ORC, Feather, TFRecord)}
# Matches the names that Beam, Hadoop, Hive and BigQuery give to their output shards.
_SHARD = re.compile(
    r"(.*-\d{5}-of-\d{5}|part-([mr]-)?\d{5}|0\d{5}_\d+|.*0{6}\d{6})"
    r"(\.(gz|bz2|xz|zst|zlib|zz|deflate))?"
)
_LAKEHOUSE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_ICEBERG_VERSION = re.compile(r"(v\d+|\d+-[\da-f-]{36})(\.gz)?\.metadata\.json")
_HIVE_TRANSACTION = re.compile(r"(delete_)?delta_\d{7,}_\d{7,}.*")


def format_of(name: str) -> type[Format] | None:
    # Sharded names such as data.csv-00000-of-00004 keep their format.
    suffixes = [part.partition("-")[0] for part in os.path.basename(name).lower().split(".")[1:]]
    return next((_FORMATS[suffix] for suffix in reversed(suffixes) if suffix in _FORMATS), None)


def _format_for(path: str, content: Content, encoding: str) -> type[Format]:
    if {"xl/workbook.xml", "content.xml"} & set(content.members):
        raise DataError(f"{path} is a spreadsheet; save it as CSV.")
    if content.compression == "zip" and len(content.members) != 1:
        raise DataError(
            f"{path} holds {len(content.members)} files; unpack it, or zip one table alone."
        )
    named = format_of(content.members[0] if content.members else path)
    kind = content.binary_kind
    if named is XarrayFile and kind not in _BINARY_FORMATS:
        return XarrayFile
    if kind and kind in _BINARY_FORMATS:
        if content.compression and kind != "Avro" and not content.is_tfrecord:
            raise DataError(f"{path} is {kind} inside {content.compression}; unpack it.")
        return _BINARY_FORMATS[kind]
    if kind and not encoding.startswith(("utf-16", "utf-32")):
        raise DataError(
            f"{path} is {kind}, which cannot be read. Save the table as CSV, JSON, "
            f"{', '.join(_BINARY_FORMATS)} or .npz."
        )
    text = content.head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if named is JsonLines or (not named and re.match(r'(\[\s*)?\{\s*"|$', text)):
        return JsonArray if re.match(r"\[|\{ *[\r\n]", text) else JsonLines
    return named or Delimited


def open_file(path: str, options: ReadOptions) -> Format:
    """Opens a file as a table, in the format that its name and first bytes show."""
    suffix = path.lower().rpartition(".")[2]
    if suffix in ("xlsx", "xls", "ods"):
        raise DataError(f"{path} is a spreadsheet; save it as CSV.")
    # These formats check their own content, so the suffix is enough.
    if _FORMATS.get(suffix) in (Parquet, XarrayFile, NumpyArchive):
        return _FORMATS[suffix](path, options)
    if format_of(path) is NumpyArchive:
        return NumpyArchive(path, options)
    content = read_head(path)
    return _format_for(path, content, options.encoding)(path, options, content.compression)


def open_serialized(path: str, options: ReadOptions) -> Format:
    """Opens a file like `open_file`, but leaves a TFRecord file's records serialized."""
    # A Zarr store is a folder, which has no first bytes.
    if format_of(path) is not XarrayFile and (content := read_head(path)).is_tfrecord:
        return SerializedRecords(path, options, content.compression)
    return open_file(path, options)


def open_copyable(
    path: str, options: ReadOptions, first: CopyableFormat | None = None
) -> CopyableFormat | None:
    """Opens a file whose records are to be copied into one file with those of `first`.

    Returns None for an empty file, as Beam writes for a shard with no rows.
    """
    content = read_head(path)
    if not content.head and not content.members:
        return None
    if not isinstance(file := open_serialized(path, options), CopyableFormat):
        raise DataError(f"{path} is not TFRecords, CSV or Parquet, so it cannot be sampled.")
    for what, value in file.layout.items():
        if first and value != (expected := first.layout[what]):
            raise DataError(
                f"{path} and {first.path} differ in their {what} ({value} and {expected}), "
                "so their records cannot share a file. Sample files of one kind."
            )
    if isinstance(file, SerializedRecords) and isinstance(first, SerializedRecords):
        file.feature_types = first.feature_types
    return file


def find_files(patterns: Iterable[str]) -> list[str]:
    """Expands paths, globs and folders, in a fixed order."""
    files = []
    for pattern in patterns:
        matches = [pattern] if storage.exists(pattern) else []
        if not matches and glob.has_magic(pattern):
            # Escape the part of the path that exists, so that "data [old]" is not a pattern.
            literal = "" if storage.is_remote(pattern) else pattern
            while literal and not storage.exists(literal):
                literal = os.path.dirname(literal)
            matches = storage.glob(glob.escape(literal) + pattern[len(literal) :])
            # Skip Beam's empty shards at the start, since the first file gives the columns.
            while len(matches) > 1 and _is_empty_shard(matches[0]):
                del matches[0]
        if not matches:
            raise DataError(f"No such file: {pattern}")
        for match, file in zip(matches, for_each_file(_as_file, matches), strict=True):
            files += [file] if file else _tables_in(match)
    formats = (Parquet, ORC, Avro, None)  # Hive's ORC files have no suffix.
    _refuse_lakehouse_tables(file for file in files if format_of(file) in formats)
    return list(dict.fromkeys(files))


def _as_file(path: str) -> str | None:
    """Returns the path of a single table, or None if the path is a folder of tables."""
    if path.rstrip("/").endswith(".zarr"):
        return path.rstrip("/")
    if storage.is_in_bucket(path) and (file := ListedPath.create(path)).stat.size:  # Not a folder.
        return file
    return None if storage.is_folder(path) else path.rstrip("/")


def _is_left_over(name: str) -> bool:
    """Whether a file is a by-product, such as `_SUCCESS`, `_temporary/x` or Excel's lock file."""
    return any(part.startswith(("_", "~$")) and "=" not in part for part in name.split("/"))


def _is_empty_shard(path: str) -> bool:
    is_shard = _SHARD.fullmatch(os.path.basename(path)) and not storage.is_folder(path)
    return bool(is_shard) and not read_head(path).head


def _is_table(path: str) -> bool:
    name = os.path.basename(path)
    if format_of(name) or name.endswith(".zip"):
        return True
    if _SHARD.fullmatch(name):
        return not _is_empty_shard(path)
    # TensorBoard's logs are TFRecords too, but not of examples.
    return "tfevents" not in name and read_head(path).binary_kind in _BINARY_FORMATS


def _tables_in(folder: str) -> list[str]:
    paths = [path for name, path in listed_under(folder).items() if not _is_left_over(name)]
    tables = list(itertools.compress(paths, for_each_file(_is_table, paths)))
    if not tables:
        raise DataError(
            f"{folder} holds no {', '.join('.' + s for s in _FORMATS)} file, "
            "and no binary table under another name."
        )
    return tables


def _lakehouse_kind(folder: str) -> str | None:
    if _HIVE_TRANSACTION.fullmatch(os.path.basename(folder)):
        return "a transactional Hive"
    with contextlib.suppress(OSError):  # A user may be allowed to read only the files.
        for log, kind in _LAKEHOUSE_LOGS.items():
            if storage.is_folder(os.path.join(folder, log)):
                return kind
        if any(map(_ICEBERG_VERSION.match, storage.list_folder(os.path.join(folder, "metadata")))):
            return "an Iceberg"
    return None


def _folders_above(paths: Iterable[str]) -> list[str]:
    """Returns the paths' ancestor folders, except partitions, which are many and hold no log."""
    folders: set[str] = set()
    for folder in map(storage.absolute, set(map(os.path.dirname, paths))):
        while folder not in folders and os.path.basename(folder) and not folder.endswith(":"):
            folders.add(folder)
            folder = os.path.dirname(folder)
    return sorted(folder for folder in folders if "=" not in os.path.basename(folder))


def _refuse_lakehouse_tables(paths: Iterable[str]) -> None:
    """Raises if any file is part of a table whose data files also hold deleted or replaced rows."""
    folders = _folders_above(paths)
    for folder, kind in zip(folders, for_each_file(_lakehouse_kind, folders), strict=True):
        if kind:
            raise DataError(
                f"{folder} holds {kind} table, whose files also hold deleted and replaced rows. "
                "Write the current rows to plain Parquet in another folder, or pass a Spark "
                "DataFrame to fit()."
            )
