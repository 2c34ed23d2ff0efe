"""Columns whose values are looked up in a vocabulary: categories and booleans."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells, ids
from estrata.columns.arrow import cast_to_text, count_values
from estrata.columns.column import CODES, Column, LabelRanks, checked, filled_text
from estrata.columns.limits import MAX_CELL_BYTES, MAX_VOCABULARY
from estrata.columns.statistics import FIRST_VALUE, MISSING, UNSEEN, Statistics
from estrata.process.lazy import tf
from estrata.types import Tensor

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid|index|no|nr)$)|[a-z]I[dD]$")
_TOKEN = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[\w+/=-]{6,}")  # Such as base 62 or 64.
_INTEGER_TEXT = re.compile(r"(-?\d+)(\.0)?")
_MAX_ALL_VOCABULARIES = 50_000
_MIN_ROWS_FOR_OWN_ID = 50
_BINS = 20
_FEW_VALUES = 1000  # Up to here, a dense update of the embeddings beats a sparse one.


def with_variants(values: Iterable[str]) -> tuple[str, ...]:
    """Adds "17.0" for "17" and the reverse, since pandas writes integers with gaps as floats."""
    values = tuple(values)
    matches = filter(None, map(_INTEGER_TEXT.fullmatch, values))
    return (*values, *(match[1] if match[2] else f"{match[1]}.0" for match in matches))


@functools.lru_cache(1024)
def _tables(column: "Category", vocabulary: tuple[str, ...]) -> tuple[dict[str, int], ...]:
    """Returns two tables of ids: by exact text, and by `cells.fold_text` for other spellings."""
    exact = column.ids(vocabulary)
    for value, value_id in list(exact.items()):
        exact.setdefault(with_variants([value])[-1], value_id)
    exact |= dict.fromkeys(("", *column.missing), MISSING)
    folded: dict[str, int] = {}
    for form in ("NFC", "NFD"):  # macOS writes é as two characters.
        normal = pa.array([unicodedata.normalize(form, value) for value in exact])
        folds = cells.fold_text(normal, not column.is_id)
        for fold, value_id in zip(folds, exact.values(), strict=True):
            folded.setdefault(fold, value_id)
    return exact, folded


@functools.lru_cache(1024)
def _has_hashes(vocabulary: tuple[str, ...]) -> bool:
    return ids.has_hashes(pa.array(vocabulary, pa.string()))


def _hash_table(ids_by_text: dict[str, int]) -> Any:
    entries = tf.lookup.KeyValueTensorInitializer(
        list(ids_by_text), list(ids_by_text.values()), tf.string, tf.int32
    )
    return tf.lookup.StaticHashTable(entries, UNSEEN)


class VocabularyColumn(Column):
    """The base class of categories, lists and text, whose strings are looked up in a vocabulary."""

    def parse(self, text: pa.Array, formats: Sequence[str]) -> pa.Array:
        too_long = pc.greater(pc.binary_length(text), MAX_CELL_BYTES)
        return pc.if_else(too_long, None, text) if too_long.true_count else text

    def parse_error(self, cell: str) -> str:
        return f"a cell in column {self.name!r} is over the limit of {MAX_CELL_BYTES:,} bytes."

    def keeps_ids(self, size: int, coverage: float) -> bool:
        return size > _FEW_VALUES

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        return statistics.vocabularies.get(self.name)

    def exportable_edges(self, edges: list[Any], domain: Any) -> list[Any]:
        if domain is None:
            return edges
        hashes = ids.as_hashes(pa.array(edges, pa.string())).to_pylist()
        written = (
            edge if edge in domain else hashed for edge, hashed in zip(edges, hashes, strict=True)
        )
        return [value for value in dict.fromkeys(written) if value in domain]


class Category(VocabularyColumn):
    kind: str = "category"
    form = CODES

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        return True

    def infer_settings(self, sample: pa.Array) -> Column:
        missing = (*cells.MISSING_TEXT, *self.missing)
        text = cells.as_text(sample, missing)
        others = [cell for cell in pc.unique(text).drop_null()[:1000].to_pylist() if cell != "NA"]
        acronyms = sum(cell.isalpha() and cell.isupper() and len(cell) <= 4 for cell in others)
        # "NA" is a value among codes such as US and EMEA, or where blanks already mark the missing.
        has_both = text.null_count and pc.equal(text, "NA").true_count
        if acronyms * 2 <= len(others) and not has_both:
            missing = (*missing, "NA")
        tokens = sum(bool(_TOKEN.fullmatch(cell)) for cell in others)
        is_id = bool(ID_NAME.search(self.name)) or 2 * tokens > max(len(others), 20)
        return self.model_copy(update={"missing": missing, "is_id": is_id})

    def looks_like_id(self, distinct: pa.Array) -> bool:
        return True

    def text(self, values: pa.Array) -> pa.Array:
        return cast_to_text(values) if self.is_key else super().text(values)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        counted = count_values(values)
        folds = cells.fold_text(counted["values"], not self.is_id)
        commonest: dict[str, tuple[str, int]] = {}
        counts = collections.Counter[str]()
        for fold, value, count in zip(folds, *counted.to_pydict().values(), strict=True):
            usual, usual_count = commonest.setdefault(fold, (value, count))
            # A frequent variant gets its own id, since "Mb" may not mean "MB".
            gets_own_id = count >= _MIN_ROWS_FOR_OWN_ID or (count > 1 and 5 * count >= usual_count)
            counts[value if gets_own_id else usual] += count
        max_size = min(MAX_VOCABULARY, max(_MAX_ALL_VOCABULARIES // same_kind_count, 100))
        # Values seen once are left out, so that they train the out-of-vocabulary embedding.
        frequent = [value for value, count in counts.most_common(max_size) if count > 1]
        statistics.vocabularies[self.name] = tuple(frequent)

    def ids(self, vocabulary: Sequence[str]) -> dict[str, int]:
        return {value: FIRST_VALUE + index for index, value in enumerate(vocabulary)}

    def id_count(self, statistics: Statistics) -> int:
        return FIRST_VALUE + len(statistics.vocabularies[self.name])

    def _lookup(self, values: pa.Array, vocabulary: tuple[str, ...]) -> NDArray[np.int64]:
        exact, folded = _tables(self, vocabulary)
        text = values.cast(pa.string()).fill_null("")
        distinct = pc.unique(text)
        value_ids = np.array([exact.get(cell, UNSEEN) for cell in distinct.to_pylist()], np.int64)
        folds = cells.fold_text(distinct.filter(value_ids == UNSEEN), not self.is_id)
        value_ids[value_ids == UNSEEN] = [folded.get(fold, UNSEEN) for fold in folds]
        if _has_hashes(vocabulary):
            hashes = ids.as_hashes(distinct.filter(value_ids == UNSEEN)).to_pylist()
            value_ids[value_ids == UNSEEN] = [exact.get(each, UNSEEN) for each in hashes]
        return value_ids[np.asarray(pc.index_in(text, distinct))]

    def encode(self, values: pa.Array, statistics: Statistics) -> NDArray[np.int64]:
        vocabulary = statistics.vocabularies[self.name]
        if not pa.types.is_dictionary(values.type):
            return self._lookup(values, vocabulary)
        distinct = pa.concat_arrays([values.dictionary, pa.nulls(1, values.dictionary.type)])
        indices = values.indices.fill_null(len(values.dictionary))
        return self._lookup(distinct, vocabulary)[np.asarray(indices)]

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        vocabulary = statistics.vocabularies[self.name]
        exact, folded = map(_hash_table, _tables(self, vocabulary))
        value_ids = exact.lookup(raw)
        # Only cells with no exact match are normalised and looked up again.
        unseen = tf.where(tf.equal(value_ids, UNSEEN))
        others = tf.strings.regex_replace(tf.gather_nd(raw, unseen), cells.SPACES, " ")
        others = tf.strings.strip(others)
        retried = exact.lookup(others)
        folds = others if self.is_id else tf.strings.upper(others, "utf-8")
        retried = tf.where(tf.equal(retried, UNSEEN), folded.lookup(folds), retried)
        if _has_hashes(vocabulary):
            retried = ids.retry_by_hash(retried, UNSEEN, others, exact.lookup)
        return tf.tensor_scatter_nd_update(value_ids, unseen, retried)

    def may_hold_ids(self, values: pa.ChunkedArray, labels: LabelRanks) -> bool:
        return bool(pc.count_distinct(values).as_py() > _FEW_VALUES)

    def id_text(self, values: pa.Array) -> pa.Array:
        return values.cast(pa.string())

    def _usual_text(self, statistics: Statistics) -> list[str]:
        """Returns each id's commonest text. Variants, such as in capitals, share the id."""
        return [""] * FIRST_VALUE + list(statistics.vocabularies[self.name])

    def lookup_text(self, values: pa.Array, encoded: Any, statistics: Statistics) -> pa.Array:
        usual = pa.array(self._usual_text(statistics)).take(encoded)
        return pc.if_else(encoded == UNSEEN, self.id_text(values), usual)

    def lookup_text_in_graph(self, raw: Tensor, encoded: Tensor, statistics: Statistics) -> Tensor:
        usual = tf.gather(self._usual_text(statistics), encoded)
        return tf.where(tf.equal(encoded, UNSEEN), raw, usual)

    def bin_edges(self, values: pa.ChunkedArray) -> list[str]:
        counted = pc.value_counts(values.drop_null().cast(pa.string()))
        order = np.argsort(-np.asarray(counted.field("counts")), kind="stable")[:_BINS]
        return [item["values"] for item in counted.take(order).to_pylist() if item["counts"] > 9]

    def bin_indices(self, values: pa.ChunkedArray, edges: list[Any]) -> NDArray[np.int64]:
        value_ids = Category(name=self.name, is_id=self.is_id)._lookup(values, tuple(edges))
        return np.where(value_ids < FIRST_VALUE, len(edges), value_ids - FIRST_VALUE)

    def is_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> NDArray[np.bool_]:
        return np.equal(self._lookup(values, tuple(domain)), UNSEEN)

    def expected_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> float:
        """Estimates by leave-one-out: counts rows whose value would be unknown without them."""
        counted = pc.value_counts(values.drop_null())
        counts = np.asarray(counted.field("counts"))
        left_out = self.is_out_of_domain(counted.field("values"), domain)
        is_marginal = counts <= counts[left_out].max(initial=1) + 1
        return float(counts[is_marginal].sum() / len(values))


class Boolean(Category):
    kind: str = "boolean"

    arrow_type = pa.bool_()
    infer_settings = Column.infer_settings
    parse_error = Column.parse_error

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        truths = cells.parse_booleans(pc.unique(filled_text(sample, missing)))
        has_both = not truths.null_count and len(pc.unique(truths)) == 2
        return bool(has_both or pa.types.is_boolean(sample.type))

    def parse(self, text: pa.Array, formats: Sequence[str]) -> pa.Array:
        return cells.parse_booleans(text)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        statistics.vocabularies[self.name] = ("false", "true")

    def ids(self, vocabulary: Sequence[str]) -> dict[str, int]:
        falses = dict.fromkeys(cells.FALSE_WORDS, FIRST_VALUE)
        return falses | dict.fromkeys(cells.TRUE_WORDS, FIRST_VALUE + 1)

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        value_ids = super().encode_in_graph(raw, statistics)
        message = f"{self.name} takes true or false, not"
        return checked(value_ids, tf.not_equal(value_ids, UNSEEN), message, raw)
