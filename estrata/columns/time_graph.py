"""Parses times with standard ops, which is all that TF Serving has."""

import re
from collections.abc import Sequence

import numpy as np

from estrata.columns import cells
from estrata.process.lazy import tf
from estrata.types import Tensor

_ISO = (
    r"^(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
    r" ?(?:Z|UTC|([+-])(\d\d)(?::?(\d\d))?)?$"
)
_FIELDS = {
    "Y": r"(\d{4})",
    "y": r"(\d\d)",
    **dict.fromkeys("mdHIMS", r"(\d\d?)"),
    **dict.fromkeys("bB", "([a-z]{3})[a-z]*"),
    "f": r"(\d+)",
    "p": "([ap])m",
}
_ANY_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d)(?:\.(\d+))?)?(?: ([ap])m)?"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def _civil_seconds(fields: Sequence[Tensor]) -> Tensor:
    """Returns seconds since 1970, or NaN for a day or an hour that does not exist."""
    year, month, day, hour, minute, second = fields
    is_leap = tf.equal(year % 4, 0) & (tf.not_equal(year % 100, 0) | tf.equal(year % 400, 0))
    lengths = tf.constant([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 0], tf.float64)
    last_day = tf.gather(lengths, tf.cast(tf.minimum(month, 13), tf.int32))
    last_day += tf.cast(is_leap & tf.equal(month, 2), tf.float64)
    exists = (day >= 1) & (day <= last_day) & (hour < 24) & (minute < 60) & (second < 62)
    # After Howard Hinnant's days_from_civil: years begin in March.
    year -= tf.cast(month <= 2, tf.float64)
    day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    days = year * 365 + year // 4 - year // 100 + year // 400 + day_of_year - 719_468
    return _or_nan(exists, days * 86_400 + hour * 3600 + minute * 60 + second)


def _or_nan(condition: Tensor, seconds: Tensor) -> Tensor:
    return tf.where(condition, seconds, tf.constant(np.nan, tf.float64))


def _from_iso(text: Tensor) -> Tensor:
    fits = tf.strings.regex_full_match(text, _ISO)
    listed = tf.strings.regex_replace(
        tf.where(fits, text, "0000-00-00"), _ISO, r"\1,\2,\3,0\4,0\5,0\6,\70\8,\70\9"
    )
    *fields, zone_hours, zone_minutes = tf.io.decode_csv(listed, [tf.constant([0], tf.float64)] * 8)
    return _civil_seconds(fields) - zone_hours * 3600 - zone_minutes * 60


def _pattern(date_format: str) -> tuple[str, str] | None:
    """Returns a regex for what `cells.parse_times` reads, and the directive of each group."""
    if date_format == cells.CLOCK:
        return _ANY_CLOCK, "HMSfp"
    directives = "".join(re.findall("%(.)", date_format))
    if not set(directives) <= set(_FIELDS):
        return None
    pattern = "".join(
        _FIELDS[part[1]] if part[:1] == "%" else re.escape(part.lower())
        for part in re.split("(%.)", date_format)
    )
    if set(directives) & set("HI"):
        return pattern, directives.replace("I", "H")
    return f"{pattern}(?: {_ANY_CLOCK})?", directives + "HMSfp"


def _from_pattern(text: Tensor, pattern: str, directives: str) -> Tensor:
    text = tf.strings.lower(text)
    fits = tf.strings.regex_full_match(text, pattern)
    groups = ",".join(f"\\{i + 1}" for i in range(len(directives)))
    listed = tf.strings.regex_replace(text, f"^{pattern}$", groups)
    listed = tf.where(fits, listed, "," * (len(directives) - 1))
    parts = dict(zip(directives, tf.io.decode_csv(listed, [[""]] * len(directives)), strict=True))

    def number(directive: str, default: float = 0, prefix: str = "0") -> Tensor:
        if directive not in parts:
            return tf.fill(tf.shape(text), tf.constant(default, tf.float64))
        return tf.strings.to_number(prefix + parts[directive], tf.float64)

    year, month, hour = number("Y", 1900), number("m", 1), number("H")
    if "y" in parts:
        year = 1969 + (number("y") - 69) % 100
    for directive in set("bB") & set(parts):
        is_month = tf.cast(tf.equal(parts[directive][:, None], _MONTHS), tf.float64)
        month = tf.linalg.matvec(is_month, tf.range(1, 13, dtype=tf.float64))
    if "p" in parts:
        afternoon = 12 * tf.cast(tf.equal(parts["p"], "p"), tf.float64)
        hour = tf.where(tf.equal(parts["p"], ""), hour, hour % 12 + afternoon)
    second = number("S") + number("f", prefix="0.")
    return _or_nan(fits, _civil_seconds([year, month, number("d", 1), hour, number("M"), second]))


def seconds(text: Tensor, written_as: str | None) -> Tensor:
    """Reads ISO 8601, or else the training data's format. Any other text gives NaN."""
    iso_seconds = _from_iso(text)
    if written_as in (None, cells.ISO) or not (pattern := _pattern(str(written_as))):
        return iso_seconds
    return tf.where(tf.math.is_nan(iso_seconds), _from_pattern(text, *pattern), iso_seconds)
