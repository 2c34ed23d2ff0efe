"""String operations that take an Arrow array or a tensor, so that a rule is written only once.

Both libraries use RE2. Patterns must not name a Unicode class that grows, such as the letters,
because a server may have a different version of Unicode than training had.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.process.lazy import tf

_CASED_BELOW = 0x2000  # Latin, Greek, Cyrillic, Armenian and Georgian.


def matches(text: Any, pattern: str) -> Any:
    if isinstance(text, pa.Array):
        return pc.match_substring_regex(text, pattern)
    return tf.strings.regex_full_match(text, rf"\C*(?:{pattern})\C*")


def replace(text: Any, pattern: str, rewrite: str) -> Any:
    if not isinstance(text, pa.Array):
        return tf.strings.regex_replace(text, pattern, rewrite)
    if not matches(text, pattern).true_count:  # Several times quicker.
        return text
    return pc.replace_substring_regex(text, pattern, rewrite)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    select = pc.if_else if isinstance(condition, pa.Array) else tf.where
    return select(condition, chosen, otherwise)


def is_one_of(text: Any, words: Sequence[str]) -> Any:
    if isinstance(text, pa.Array):
        return pc.is_in(text, pa.array(words, pa.string()))
    if not words:
        return tf.zeros_like(text, tf.bool)
    # One pattern, because tf.equal would copy every cell once for each word.
    return tf.strings.regex_full_match(text, "|".join(map(re.escape, words)))


def strip(text: Any) -> Any:
    """Strips text whose only kind of space is the plain one."""
    return pc.ascii_trim(text, " ") if isinstance(text, pa.Array) else tf.strings.strip(text)


@functools.cache
def _lower_case() -> list[int]:
    return [ord(chr(code).lower()[0]) for code in range(_CASED_BELOW)]


def lower(text: Any) -> Any:
    """Converts to lower case by our own table, since Arrow, TensorFlow and locales disagree."""
    if isinstance(text, pa.Array):
        non_ascii = pc.invert(pc.string_is_ascii(text))
        lowered = [cell.translate(_lower_case()) for cell in text.filter(non_ascii).to_pylist()]
        return pc.replace_with_mask(pc.ascii_lower(text), non_ascii, pa.array(lowered, pa.string()))
    starts, codes = tf.raw_ops.UnicodeDecode(input=text, input_encoding="UTF-8")
    steps = np.append(np.array(_lower_case()) - np.arange(_CASED_BELOW), 0).astype(np.int32)
    codes += tf.gather(steps, tf.minimum(codes, _CASED_BELOW))
    return tf.raw_ops.UnicodeEncode(
        input_values=codes, input_splits=starts, output_encoding="UTF-8"
    )
