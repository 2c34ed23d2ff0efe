"""CSV and other delimited text, with the titles, padding and blank rows that people save."""

import codecs
import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from estrata.columns.cells import as_text, parse_numbers
from estrata.columns.limits import MAX_CELL_BYTES
from estrata.data.files import dialect, header_footer
from estrata.data.files.decimal_marks import normalise_number_columns
from estrata.data.files.formats import (
    CHUNK_BYTES,
    RECORD,
    CopyableFormat,
    LocatedRecords,
    Positions,
    RawBatch,
    Split,
    TextFormat,
    checked_names,
    count_byte,
    line_bounds,
    record_table,
    tidy_name,
)
from estrata.errors import DataError

NO_SEPARATOR = "\x1f"  # For a file of one column, whose cells may hold any real separator.
_HEAD_BYTES = 1 << 20
_SNIFFED_ROWS = 200
_NEWLINE = re.compile(rb"\r\n?|\n")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r?\n')

csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_CELL_BYTES))


def _is_padded(cell: str) -> bool:
    return cell != cell.strip()


def _filled_end(data: bytes, end: int) -> int:
    """Returns the end offset of the last non-blank line before `end`."""
    last = len(data[:end].rstrip())
    ending = _NEWLINE.search(data, last, end) if last else None
    return ending.end() if ending else end


def filled_rows(rows: pa.RecordBatch) -> pa.Array:
    """Returns a mask of the non-empty rows. Spreadsheets save an empty row as only separators."""
    is_filled = np.zeros(rows.num_rows, bool)
    for column in rows.columns:
        if not is_filled.all():
            is_filled |= np.asarray(as_text(column, [""]).is_valid())
    return pa.array(is_filled)


class Delimited(TextFormat, CopyableFormat):
    def __post_init__(self) -> None:
        with self.open() as stream:
            head = stream.read(_HEAD_BYTES)
            if stream.read(1):
                head = head[: super().row_end(head)]
        text = self.decode(head, 1)
        if "\0" in text:
            line = 1 + text.count("\n", 0, text.index("\0"))
            raise DataError(
                f"{self.path}, line {line} holds a NUL byte. If the file is UTF-16, set "
                "data.encoding: utf-16; otherwise remove the byte."
            )
        if not text.strip():
            raise DataError(f"{self.path} has no rows, or its first line is over 1 MB long.")
        hint = _EXCEL_HINT.match(text)
        delimiter, self.backslash = (hint[1], False) if hint else dialect.sniff(text)
        self._separate_by(self.options.delimiter or delimiter, text)
        if not (hint or self.options.delimiter) and self._is_one_column(text):
            self._separate_by(NO_SEPARATOR, text)
        self._find_header(text)
        self._bom = codecs.BOM_UTF8 if head.startswith(codecs.BOM_UTF8) else b""
        self._newline = ending[0] if (ending := _NEWLINE.search(head)) else b"\n"

    @property
    def may_lack_header(self) -> bool:
        """Whether a column's name is a number, as when a row of data was taken for the header."""
        numbers = parse_numbers(pa.array(self.data_names, pa.string()), ".")
        return bool(numbers.null_count < len(numbers))

    def _separate_by(self, delimiter: str, text: str) -> None:
        self.delimiter = delimiter
        # Arrow treats a quote that follows padding as part of the text.
        outside_quotes = re.sub(r'"[^"]*"', '"', text) if '"' in text else ""
        self.is_aligned = self.delimiter == " " and dialect.is_aligned(text)
        self.pads_quotes = self.delimiter != " " and bool(
            re.search(f'(^|{re.escape(self.delimiter)}) +"', outside_quotes, re.M)
        )

    def _is_one_column(self, text: str) -> bool:
        """Whether the first line is one cell, and the lines below it form no wider table."""
        widths = (len(cells) for *_, cells in itertools.islice(self._rows(text), _SNIFFED_ROWS))
        if self.options.columns or next(widths, 0) != 1:
            return False
        below = collections.Counter(itertools.dropwhile(lambda width: width == 1, widths))
        regular = max((count for width, count in below.items() if width > 1), default=0)
        return not below or regular < 0.8 * below.total()

    def _rows(self, text: str, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """Yields each row's first and last line, counted from 1, and its cells."""
        if self.is_aligned:
            text = dialect.single_spaced(text.encode()).decode()
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            escapechar="\\" if self.backslash else None,
            skipinitialspace=self.pads_quotes,
            strict=strict,
        )
        previous = 0
        for cells in reader:
            is_one_column = len(getattr(self, "data_names", "")) == 1
            if is_one_column or len(cells) > 1 or "".join(cells).strip():
                yield previous + 1, reader.line_num, cells or [""]
            previous = reader.line_num

    def _find_header(self, text: str) -> None:
        rows = list(itertools.islice(self._rows(text), _SNIFFED_ROWS))
        given = list(self.options.columns)
        width = header_footer.usual_width(cells for *_, cells in rows)
        if given and len(given) != width:
            raise DataError(
                f"{self.path} has {width} columns, but data.columns names {len(given)}."
            )

        start = header_footer.table_start([cells for *_, cells in rows], len(given))
        first_line, last_line, cells = rows[start]
        cells = [cells[0].removeprefix("# "), *cells[1:]]
        written = [tidy_name(cell).lower() for cell in cells]
        is_header = not given or written == [name.lower() for name in given]
        self.data_names = checked_names(self.path, given or cells)
        above = last_line if is_header else first_line - 1
        below = [row for row in rows if row[0] > above and header_footer.count_filled(row[2])]
        if is_header and len(below) > 1 and self._holds_units(below):
            above = below[0][1]
        after_first = [cell for row in below[:20] for cell in row[2][1:] if cell]
        self.pads_cells = (
            self.pads_quotes
            or (is_header and any(map(_is_padded, cells)))
            or (bool(after_first) and all(map(_is_padded, after_first)))
        )
        self._preamble = "".join(itertools.islice(io.StringIO(text, newline=""), above))
        self._preamble_lines = above

    def _holds_units(self, rows: Sequence[tuple[int, int, list[str]]]) -> bool:
        verdict = header_footer.classify_first_row([row[2] for row in rows], self.options.missing)
        if verdict == "doubtful":
            line, _, cells = rows[0]
            raise DataError(
                f"{self.path}, line {line}: {self.delimiter.join(cells)[:80]!r} may be a row of "
                "units, not of data. Delete it; or if it is data, list its words for a missing "
                "value in data.missing."
            )
        return verdict == "units"

    def _odd_quotes(self, block: bytes, start: int, end: int) -> bool:
        escaped = block[start:end].replace(b"\\\\", b"").count(b'\\"') if self.backslash else 0
        return bool((count_byte(block, b'"', start, end) - escaped) % 2)

    def row_end(self, block: bytes) -> int:
        end = super().row_end(block)
        while self.backslash and block.endswith(b"\\\n", 0, end):  # Perhaps inside a cell.
            end = block.rfind(b"\n", 0, end - 1) + 1
        last = end
        in_quotes = self._odd_quotes(block, 0, end)
        while in_quotes and end and last - end <= MAX_CELL_BYTES:
            earlier = block.rfind(b"\n", 0, end - 1) + 1
            in_quotes ^= self._odd_quotes(block, earlier, end)
            end = earlier
        # If no row ends outside quotes, the odd quote was an inch mark or the like: ignore it.
        end = last if in_quotes or not end else end
        # Leave trailing blank lines to the next chunk: they are ignored only at the file's end.
        return _filled_end(block, end) if len(self.data_names) == 1 else end

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        return (batch for *_, batch in self._read_with_text(split))

    def _texts(self, split: Split) -> Iterator[tuple[int, int, bytes]]:
        for chunk, data in self.chunks(split, CHUNK_BYTES * self.chunks_per_piece):
            line, end = chunk.first_line, chunk.start + len(data)
            if chunk.start == 0:
                data = data.removeprefix(codecs.BOM_UTF8)[len(self._preamble.encode()) :]
                line += self._preamble_lines
            start = end - len(data)
            data = data.removesuffix(b"\x1a")  # DOS's end-of-file mark.
            if len(self.data_names) == 1:  # In one column, only trailing blank lines are dropped.
                data = data[: _filled_end(data, len(data))]
            if data and not data.isspace():
                yield start, line, data

    def _read_with_text(self, split: Split) -> Iterator[tuple[int, int, bytes, RawBatch]]:
        """Yields a chunk's first byte and first line, its text, and its rows."""
        for start, line, data in self._texts(split):
            cells = self._parse(data, line)
            locate_row = functools.partial(self._locate_row, data, line)
            if (row := header_footer.labelled_total(cells)) is not None:
                chunks = (self._parse(text, first) for _, first, text in self._texts(Split()))
                if header_footer.adds_up(cells.slice(row, 1), chunks):
                    raise DataError(
                        f"{self.path}, {locate_row(row)}: this looks like a row of totals, not of "
                        "data. Delete it; or if it is data, move it up."
                    )
            yield start, line, data, RawBatch(cells, locate_row)

    def _parse(self, data: bytes, line: int) -> pa.RecordBatch:
        separator = re.escape(self.delimiter.encode())
        if self.is_aligned:
            data = dialect.single_spaced(data)
        if self.backslash:  # Arrow drops every backslash, which would turn MySQL's \N into N.
            data = re.sub(rb'(\\[\\"\'\r\n%b])|(\\)' % separator, rb"\1\2\2", data)
        if self.pads_quotes:
            padded_cell = rb'(^|%b) *("(?:[^"]|"")*") *' % separator
            data = re.sub(padded_cell, rb"\1\2", data, flags=re.M)
        try:
            table = self._read_table(data, self.likely_types)
        except pa.ArrowInvalid:
            try:
                table = self._read_table(data, {})
            except pa.ArrowInvalid as error:
                self._check_quoted_lines(data, line)
                self._check_row_lengths(data, line)
                raise DataError(f"{self.path}, from line {line}: {error}") from None
        if b'"' in data and (
            count_byte(data, b"\n") > table.num_rows or self._odd_quotes(data, 0, len(data))
        ):
            self._check_quoted_lines(data, line)
        named = {}
        for name, column in zip(self.data_names, table.columns, strict=True):
            if name:
                named[name] = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return header_footer.blank_repeated_headers(pa.record_batch(named))

    def _read_table(self, data: bytes, likely: Mapping[str, pa.DataType]) -> pa.Table:
        types = {str(i): likely.get(name, pa.string()) for i, name in enumerate(self.data_names)}
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=list(types), use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                escape_char="\\" if self.backslash else False,
                newlines_in_values=True,
                # In one column, an empty line is a missing value.
                ignore_empty_lines=len(self.data_names) > 1,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )

    def _check_quoted_lines(self, data: bytes, line: int) -> None:
        """Raises for an unclosed quote, which would swallow every row up to the next quote."""
        text = self.decode(data, line)
        lines = io.StringIO(text, newline="").readlines()
        for first, last, _ in self._rows(text):
            try:
                if last > first or last == len(lines):
                    list(self._rows("".join(lines[first - 1 : last]), strict=True))
            except csv.Error as error:
                if last > first or "end of data" in str(error):
                    raise DataError(
                        f"{self.path}, line {line + first - 1}: a quote opens and never closes. "
                        "The file may be cut short, or the quote may need doubling."
                    ) from None

    def _check_row_lengths(self, data: bytes, line: int) -> None:
        """Raises for a row with the wrong number of cells. Arrow's error does not name the line."""
        for first, _, cells in self._rows(self.decode(data, line)):
            if len(cells) != len(self.data_names):
                raise DataError(
                    f"{self.path}, line {line + first - 1}: the row has {len(cells)} cells, not "
                    f"{len(self.data_names)}. The file may be cut short, or a cell may need quotes."
                )

    def _locate_row(self, data: bytes, line: int, row: int) -> str:
        first, _, _ = next(itertools.islice(self._rows(self.decode(data, line)), row, None))
        return f"line {line + first - 1}"

    @property
    def layout(self) -> dict[str, Any]:
        return {
            "format": "CSV",
            "compression": self.compression,
            "columns": self.data_names,
            "delimiter": self.delimiter,
        }

    def _row_spans(self, data: bytes, line: int, rows: int) -> tuple[Positions, Positions]:
        """Returns the byte offsets at which each row of a chunk starts and ends."""
        bounds = line_bounds(data)
        if len(bounds) - 1 == rows:
            return bounds[:-1], bounds[1:]
        lines = np.array([row[:2] for row in self._rows(self.decode(data, line))], np.int64)
        if len(lines) != rows:
            raise DataError(f"{self.path}, from line {line}: it is not clear where each row ends.")
        first, last = lines.reshape(-1, 2).T
        return bounds[first - 1], bounds[last]

    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        if self.may_lack_header and not self.options.columns:
            raise DataError(
                f"{self.path}: the header has a number in it, so it may be a row of data. List "
                "the columns' names in --columns."
            )
        for start, line, data, (rows, _) in self._read_with_text(split):
            starts, ends = self._row_spans(data, line, rows.num_rows)
            filled = np.asarray(filled_rows(rows))
            columns = {name: rows.column(name).filter(filled) for name in names}
            columns = normalise_number_columns(columns, self.options.missing)
            yield LocatedRecords(columns, start + starts[filled], (ends - starts)[filled])

    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        rows = []
        for chunk, data in self.chunks(Split()):
            inside = slice(*np.searchsorted(starts, [chunk.start, chunk.start + len(data)]))
            for start, length in zip(starts[inside] - chunk.start, lengths[inside], strict=True):
                row = data[start : start + length]
                rows.append(row if row.endswith((b"\n", b"\r")) else row + self._newline)
        return record_table(rows)

    def write(self, path: str, records: pa.Table) -> None:
        """Writes this file's titles and header, and then the records, to `path`."""
        text = b"".join([self._bom, self._preamble.encode(), *records[RECORD].to_pylist()])
        self._write_compressed(path, text.decode().encode(self.options.encoding))
