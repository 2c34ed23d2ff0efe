"""Free text, as its words and its pairs of neighbouring words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells, column, personal_data, strings
from estrata.columns.arrow import is_text
from estrata.columns.bag import BagColumn, Items, first_cells
from estrata.columns.category import Category
from estrata.columns.list_cells import ITEM_SEPARATOR
from estrata.process.lazy import tf

_APOSTROPHES = r"['\x{2019}]"
# Thai, kana and Chinese characters, which are written without spaces.
_UNSPACED = r"\x{e00}-\x{e7f}\x{3040}-\x{30ff}\x{3400}-\x{9fff}"
_WORDS_BY_THEMSELVES = rf"[!?$%{_UNSPACED}\x{{2600}}-\x{{27bf}}\x{{1f300}}-\x{{1faff}}]"
# Code points that are not characters. TensorFlow turns them, and invalid bytes, into U+FFFD.
_UNREADABLE = r"\x{fffd}\x{fdd0}-\x{fdef}" + "".join(
    rf"\x{{{plane:x}fffe}}\x{{{plane:x}ffff}}" for plane in range(17)
)
_PUNCTUATION = (
    r"[\x00-\x20\x22\x23\x26-\x2f\x3a-\x3e\x40\x5b-\x60\x7b-\xbf\x{60c}\x{61b}\x{61f}\x{964}"
    r"\x{2000}-\x{206f}\x{3000}-\x{303f}\x{fe0f}\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff20}"
    rf"{_UNREADABLE}]+"
)
_MIN_ROWS = 20
_MIN_PROSE_WORDS = 12  # More than a postal address has.


class Text(BagColumn):
    kind: str = "text"
    # Whether e-mail addresses and card numbers become placeholder words. If not, every word of a
    # new vocabulary is hashed. It defaults to false for columns stored by 0.2.0.
    has_placeholders: bool = False

    keeps_repeats = False

    @property
    def item(self) -> Category:
        return Category(name=self.name, is_id=True)  # Words are in lower case already.

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        """Matches cells of several words. Short or name-like cells must also be mostly unique."""
        if not is_text(sample.type):
            return False
        text = cells.as_text(sample, (*cells.MISSING_TEXT, *missing)).drop_null()
        if len(text) < _MIN_ROWS:
            return False
        first = first_cells(text)[:1000]
        spaced = pc.count_substring_regex(first, r"\S+").to_numpy()
        words = np.median(spaced + pc.count_substring_regex(first, f"[{_UNSPACED}]").to_numpy() / 2)
        if words < 3 or (words <= 5 and 2 * personal_data.is_card(first).true_count > len(first)):
            return False
        counts = np.asarray(pc.value_counts(text).field("counts"))
        unrepeated = int(np.count_nonzero(counts == 1)) / len(text)
        if words >= _MIN_PROSE_WORDS:
            return unrepeated >= 0.5 or len(counts) > 100
        in_lower_case = pc.sum(pc.count_substring_regex(first, r"\s\p{Ll}")).as_py()
        if in_lower_case > 0.7 * (spaced - 1).sum():
            return unrepeated >= 0.5
        return bool(words >= 4 and unrepeated >= 0.95)

    def infer_settings(self, sample: pa.Array) -> column.Column:
        learnt = self.model_copy(update={"missing": (*cells.MISSING_TEXT, "NA", *self.missing)})
        text = learnt.read(sample, (), lambda row: f"Data row {row + 1}")
        # Ids with spaces between them would pass for card numbers, and all become one word.
        are_ids = strings.matches(first_cells(text.drop_null()), r"^\d+(\s+\d+)+$")
        update = {"has_placeholders": are_ids.true_count <= are_ids.false_count}
        return learnt.model_copy(update=update).with_typical_length(text)

    def mark_items(self, text: Any) -> Any:
        text = strings.lower(text)
        if self.has_placeholders:
            text = personal_data.with_placeholders(text)
        text = strings.replace(text, _APOSTROPHES, "")
        text = strings.replace(text, _WORDS_BY_THEMSELVES, r" \0 ")
        return strings.replace(text, _PUNCTUATION, ITEM_SEPARATOR)

    def items(self, text: Any) -> Items:
        words, rows = super().items(text)
        if isinstance(words, pa.Array):
            firsts = np.flatnonzero(rows[:-1] == rows[1:])
            pairs = pc.binary_join_element_wise(words.take(firsts), words.take(firsts + 1), " ")
            return Items(pa.concat_arrays([words, pairs]), np.append(rows, rows[firsts]))
        firsts = tf.where(tf.equal(rows[:-1], rows[1:]))[:, 0]
        pairs = tf.strings.join([tf.gather(words, firsts), tf.gather(words, firsts + 1)], " ")
        return Items(tf.concat([words, pairs], 0), tf.concat([rows, tf.gather(rows, firsts)], 0))
