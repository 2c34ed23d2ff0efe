"""CSV and its relatives, as people save them."""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from estrata.columns.arrow import is_text
from estrata.columns.limits import MAX_CELL_BYTES
from estrata.data.files.dialect import sniff
from estrata.data.files.formats import (
    CHUNK_BYTES,
    RawBatch,
    Split,
    TextFormat,
    checked_names,
    count_byte,
    tidy_name,
)
from estrata.data.files.header_footer import adds_up, judge_first_row, labelled_total
from estrata.errors import DataError

NO_SEPARATOR = "\x1f"  # For a file of one column, whose cells may hold any real separator.
_HEAD_BYTES = 1 << 20
_SNIFFED_ROWS = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r?\n')

csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_CELL_BYTES))


def _is_padded(cell: str) -> bool:
    return cell != cell.strip()


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _single_spaced(data: bytes) -> bytes:
    """Drops the spaces that only line the columns up."""
    return re.sub(rb'(?m)("[^"]*")|^ +| +(?=\r?$)|( ) +', rb"\1\2", data)


def _filled_end(data: bytes, end: int) -> int:
    """Where the last line before `end` that is not blank ends."""
    last = len(data[:end].rstrip())
    ending = re.compile(rb"\r\n?|\n").search(data, last, end) if last else None
    return ending.end() if ending else end


def _blank_repeated_headers(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Files that were joined end to end repeat their header."""
    if rows.num_columns < 2 or not all(map(is_text, rows.schema.types)):
        return rows
    blanks = np.ones(rows.num_rows, bool)
    for place, name in enumerate(rows.schema.names):
        if not (is_name := pc.equal(rows.column(place), pa.scalar(name, pa.string()))).true_count:
            return rows
        blanks &= np.asarray(is_name.fill_null(False))
    return rows.take(pa.array(np.arange(rows.num_rows), mask=blanks))


class Delimited(TextFormat):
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
        delimiter, self.backslash = (hint[1], False) if hint else sniff(text)
        self._separate_by(self.options.delimiter or delimiter, text)
        if not (hint or self.options.delimiter) and self._is_one_column(text):
            self._separate_by(NO_SEPARATOR, text)
        self._find_header(text)

    def _separate_by(self, delimiter: str, text: str) -> None:
        self.delimiter = delimiter
        # Arrow takes a quote after padding for part of the text.
        outside_quotes = re.sub(r'"[^"]*"', '"', text) if '"' in text else ""
        self.is_aligned = self.delimiter == " " and self._lines_up(text)
        self.pads_quotes = self.delimiter != " " and bool(
            re.search(f'(^|{re.escape(self.delimiter)}) +"', outside_quotes, re.M)
        )

    def _is_one_column(self, text: str) -> bool:
        """Whether a lone first cell is a header, since the lines under it make no wider table."""
        widths = (len(cells) for *_, cells in itertools.islice(self._rows(text), _SNIFFED_ROWS))
        if self.options.columns or next(widths, 0) != 1:
            return False
        below = collections.Counter(itertools.dropwhile(lambda width: width == 1, widths))
        regular = max((count for width, count in below.items() if width > 1), default=0)
        return not below or regular < 0.8 * below.total()

    @staticmethod
    def _lines_up(text: str) -> bool:
        """Whether a run of spaces is one separator, and not an empty cell."""
        lines = re.sub(r'"[^"]*"', '"', text).splitlines()[:_SNIFFED_ROWS]
        counts = [(line.count(" ") + 1, len(line.split())) for line in lines if line.strip()]
        single, by_runs = (len(set(widths)) for widths in zip(*counts, strict=True))
        return by_runs <= single

    def _rows(self, text: str, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """Yields each row's first and last line, counted from 1, and its cells."""
        if self.is_aligned:
            text = _single_spaced(text.encode()).decode()
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            escapechar="\\" if self.backslash else None,
            skipinitialspace=self.pads_quotes,
            strict=strict,
        )
        previous = 0
        for cells in reader:
            is_one_column = len(getattr(self, "own_names", "")) == 1
            if is_one_column or len(cells) > 1 or "".join(cells).strip():
                yield previous + 1, reader.line_num, cells or [""]
            previous = reader.line_num

    def _find_header(self, text: str) -> None:
        rows = list(itertools.islice(self._rows(text), _SNIFFED_ROWS))
        given = list(self.options.columns)
        widths = collections.Counter(len(cells) for _, _, cells in rows)
        width = max(widths, key=lambda w: (widths[w], w))
        if given and len(given) != width:
            raise DataError(
                f"{self.path} has {width} columns, but data.columns names {len(given)}."
            )

        # A title or a note fills a cell or two; the header fills most of the widest row. Its first
        # cell may be empty, above the row numbers that pandas and R write.
        fullest = max(_filled(cells) for _, _, cells in rows)
        enough = max(min(2, fullest), fullest // 2 + 1)

        def begins_table(cells: list[str]) -> bool:
            if given or cells[0].startswith("# "):
                return len(cells) == width and _filled(cells) > 0
            count = _filled(cells)
            if count and not cells[0].strip():
                count += 1
            return count >= enough

        first_line, last_line, cells = next((row for row in rows if begins_table(row[2])), rows[0])
        cells = [cells[0].removeprefix("# "), *cells[1:]]
        written = [tidy_name(cell).lower() for cell in cells]
        is_header = not given or written == [name.lower() for name in given]
        self.own_names = checked_names(self.path, given or cells)
        above = last_line if is_header else first_line - 1
        below = [row for row in rows if row[0] > above and _filled(row[2])]
        if is_header and len(below) > 1 and self._holds_units(below):
            above = below[0][1]
        after_first = [cell for row in below[:20] for cell in row[2][1:] if cell]
        self.pads_cells = (
            self.pads_quotes
            or (is_header and any(map(_is_padded, cells)))
            or (bool(after_first) and all(map(_is_padded, after_first)))
        )
        self.preamble = "".join(itertools.islice(io.StringIO(text, newline=""), above))
        self.preamble_lines = above

    def _holds_units(self, rows: Sequence[tuple[int, int, list[str]]]) -> bool:
        verdict = judge_first_row([cells for _, _, cells in rows], self.options.missing)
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
        # No cell is that long, so the odd quote was an inch mark or the like.
        end = last if in_quotes or not end else end
        # Blank lines wait for the next chunk, so that only the file's last ones end a chunk.
        return _filled_end(block, end) if len(self.own_names) == 1 else end

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        return (batch for *_, batch in self.read_with_text(split))

    def _texts(self, split: Split) -> Iterator[tuple[int, int, bytes]]:
        for chunk, data in self.chunks(split, CHUNK_BYTES * self.chunks_in_a_piece):
            line, end = chunk.first_line, chunk.start + len(data)
            if chunk.start == 0:
                data = data.removeprefix(b"\xef\xbb\xbf")[len(self.preamble.encode()) :]
                line += self.preamble_lines
            start, data = end - len(data), data.removesuffix(b"\x1a")
            if len(self.own_names) == 1:  # Where a blank line between rows is a missing value.
                data = data[: _filled_end(data, len(data))]
            if data and not data.isspace():
                yield start, line, data

    def read_with_text(self, split: Split) -> Iterator[tuple[int, int, bytes, RawBatch]]:
        """Each batch, after the byte and line at which its text begins, and that text."""
        for start, line, data in self._texts(split):
            cells, place = self._parse(data, line), functools.partial(self._place, data, line)
            if (row := labelled_total(cells)) is not None:
                whole = (self._parse(text, first) for _, first, text in self._texts(Split()))
                if adds_up(cells.slice(row, 1), whole):
                    raise DataError(
                        f"{self.path}, {place(row)}: this looks like a row of totals, not of data. "
                        "Delete it; or if it is data, move it up."
                    )
            yield start, line, data, RawBatch(cells, place)

    def _parse(self, data: bytes, line: int) -> pa.RecordBatch:
        separator = re.escape(self.delimiter.encode())
        if self.is_aligned:
            data = _single_spaced(data)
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
        for name, column in zip(self.own_names, table.columns, strict=True):
            if name:
                named[name] = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return _blank_repeated_headers(pa.record_batch(named))

    def _read_table(self, data: bytes, likely: Mapping[str, pa.DataType]) -> pa.Table:
        types = {str(i): likely.get(name, pa.string()) for i, name in enumerate(self.own_names)}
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
                ignore_empty_lines=len(self.own_names) > 1,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )

    def _check_quoted_lines(self, data: bytes, line: int) -> None:
        """A quote that is never closed swallows every row up to the next quote, or the end."""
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
        """Arrow cannot say which line is at fault."""
        for first, _, cells in self._rows(self.decode(data, line)):
            if len(cells) != len(self.own_names):
                raise DataError(
                    f"{self.path}, line {line + first - 1}: the row has {len(cells)} cells, not "
                    f"{len(self.own_names)}. The file may be cut short, or a cell may need quotes."
                )

    def lines_of_rows(self, data: bytes, line: int) -> list[tuple[int, int]]:
        """Each row's first and last line in `data`, counted from 1."""
        return [(first, last) for first, last, _ in self._rows(self.decode(data, line))]

    def _place(self, data: bytes, line: int, row: int) -> str:
        first, _, _ = next(itertools.islice(self._rows(self.decode(data, line)), row, None))
        return f"line {line + first - 1}"
