"""JSON Lines, and JSON files that hold an array of objects."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from estrata.data.files.formats import CHUNK_BYTES, Split, TextFormat, checked_names
from estrata.data.files.magic_bytes import open_decompressed
from estrata.data.files.records import Record, RecordList, Records, StreamedRecords, nesting_error
from estrata.errors import DataError

_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def _without_duplicate_keys(path: str, line: int, pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        checked_names(f"{path}, line {line}", [name for name, _ in pairs])
    return record


class JsonLines(Records, TextFormat):
    def _record(self, text: str, line: int) -> Record:
        hook = functools.partial(_without_duplicate_keys, self.path, line)
        try:
            record, cause = json.loads(text, object_pairs_hook=hook), ""
        except json.JSONDecodeError as error:
            record, cause = None, f" ({error.msg})"
        except RecursionError:
            raise nesting_error(f"{self.path}, line {line}") from None
        if not isinstance(record, dict):
            raise DataError(
                f"{self.path}, line {line}: expected one whole JSON object on the line{cause}. "
                "The file may be cut short, or may not be JSON Lines."
            )
        return record

    def _record_lists(self, split: Split) -> Iterator[RecordList]:
        for chunk, data in self.chunks(split):
            ending = "\n" if b"\n" in data else "\r"
            lines = enumerate(self.decode(data, chunk.first_line).split(ending), chunk.first_line)
            records = {line: self._record(text, line) for line, text in lines if text.strip()}
            if records:
                yield list(records.values()), [f"line {line}" for line in records].__getitem__


class JsonArray(StreamedRecords):
    """An array of objects, or indented objects one after another. It is read as a stream."""

    def _records(self) -> Iterator[tuple[Record, int]]:
        encoding = "utf-8-sig" if self.options.encoding == "utf-8" else self.options.encoding
        with open_decompressed(self.path, self.compression) as stream:
            try:
                yield from self._objects(io.TextIOWrapper(stream, encoding))
            except UnicodeError:
                raise DataError(
                    f"{self.path} is not {self.options.encoding} text. Name its encoding in "
                    "data.encoding."
                ) from None

    def _objects(self, stream: io.TextIOWrapper) -> Iterator[tuple[Record, int]]:
        text, end, line, in_array = "", 0, 1, False
        decoder = json.JSONDecoder(
            object_pairs_hook=lambda pairs: _without_duplicate_keys(self.path, line, pairs)
        )
        while True:
            if len(text) - end < CHUNK_BYTES and (more := stream.read(2 * CHUNK_BYTES)):
                text, end = text[end:] + more, 0
            start = _BETWEEN_RECORDS.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            if start == len(text) and not in_array:
                return
            if text.startswith("]" if in_array else "[", start):
                end, in_array = start + 1, not in_array
                continue
            try:
                record, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line += text.count("\n", start, error.pos)
                raise DataError(
                    f"{self.path}, line {line}: this is not valid JSON ({error.msg}). The file "
                    "may be cut short, or a record may be over 8 MB long."
                ) from None
            except RecursionError:
                raise nesting_error(f"{self.path}, line {line}") from None
            if not isinstance(record, dict):
                raise DataError(
                    f"{self.path}, line {line}: expected a JSON object for each row, but found "
                    f"{text[start:end][:40]}."
                )
            yield record, end - start
            line += text.count("\n", start, end)
