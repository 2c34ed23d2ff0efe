"""Detects the separator of a text table, and whether backslashes are escapes."""

import functools
import itertools
import re

_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 32_000
_SEPARATORS = ",;\t|\x01"
_SPACED_NUMBER = re.compile(r"(^| )[+-]?[\d.,]*\d\.?(e[+-]?\d+)?( |$)", re.I)


def _candidates(sample: str) -> list[str]:
    """Returns the separators found in most lines, preferring those that the header also has."""
    if _escapes(sample) == ["\\"]:
        sample = re.sub(r"\\.", "", sample)
    lines = re.sub(r'"[^"]*"', '"', sample).split("\n")
    common = [s for s in _SEPARATORS if 2 * sum(s in line for line in lines) >= len(lines)]
    # Words with spaces between them are more likely one column of text.
    with_numbers = sum(" " in line and bool(_SPACED_NUMBER.search(line)) for line in lines)
    first_is_spaced = " " in lines[0] and not any(s in lines[0] for s in common)
    if first_is_spaced and 2 * with_numbers >= len(lines):
        common.append(" ")
    above = list(itertools.takewhile(lambda line: not all(s in line for s in common), lines))
    in_header = [s for s in common if above and s in above[-1]]
    return in_header or common or list(_SEPARATORS)


def _escapes(sample: str) -> list[str]:
    """Returns the escape characters to try: only one, if the text shows clearly which it is."""
    edge = f"{_SEPARATORS}\n"
    if "\\" not in sample or re.search(rf'[^{edge} \\]""', sample):  # Quotes are doubled.
        return [""]
    quote_inside = re.search(rf'[{edge}]"[^"\n]*(?<!\\)\\"[^"{edge}]', sample)
    has_null = re.search(rf"[{edge}]\\N([{edge}]|$)", sample)
    if quote_inside or (has_null and "\\\n" in sample):
        return ["\\"]
    return ["", "\\"] if re.search(rf'\\["{_SEPARATORS}]', sample) else [""]


@functools.lru_cache(4)  # A file is opened more than once.
def _best_dialect(sample: str) -> tuple[str, bool]:
    pairs = list(itertools.product(_candidates(sample), _escapes(sample)))
    if len(pairs) == 1:  # The usual case. Importing clevercsv takes a tenth of a second.
        return pairs[0][0], bool(pairs[0][1])
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(separator, '"', escape) for separator, escape in pairs]
    scores = ConsistencyDetector().compute_consistency_scores(sample, dialects)
    best = max(dialects, key=lambda dialect: scores[dialect].Q or 0)
    return str(best.delimiter), bool(best.escapechar)


def sniff(text: str) -> tuple[str, bool]:
    """Returns the separator, and whether backslashes escape, that give the most regular rows."""
    sample = text[:_SAMPLE_CHARACTERS]
    if len(text) > _SAMPLE_CHARACTERS:
        sample = sample.rpartition("\n")[0] or sample
    lines = (re.sub(" +", " ", line).strip(" ") for line in re.split("[\r\n]+", sample))
    return _best_dialect("\n".join(itertools.islice(filter(None, lines), _SAMPLE_LINES)))


def single_spaced(data: bytes) -> bytes:
    """Removes the spaces that only align the columns."""
    return re.sub(rb'(?m)("[^"]*")|^ +| +(?=\r?$)|( ) +', rb"\1\2", data)


def is_aligned(text: str) -> bool:
    """Whether a run of spaces is one separator, rather than a run of empty cells."""
    lines = re.sub(r'"[^"]*"', '"', text).splitlines()[:_SAMPLE_LINES]
    counts = [(line.count(" ") + 1, len(line.split())) for line in lines if line.strip()]
    single, by_runs = (len(set(widths)) for widths in zip(*counts, strict=True))
    return by_runs <= single
