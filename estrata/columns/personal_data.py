"""Finds e-mail addresses and card numbers, which no export may hold as plain text."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import strings
from estrata.types import Floats

# Leaves out scripts that have no spaces, where the pattern would match the whole sentence.
_LETTERS = r"a-zA-Z\x{c0}-\x{dff}\x{1e00}-\x{1fff}"
_ADDRESS = rf"[{_LETTERS}\d_.+%&='\x{{2019}}-]+@([{_LETTERS}\d_-]+\.)+[{_LETTERS}]{{2,}}"
_GAP = r"[\s\x{a0}\x{2009}\x{202f}\x{2010}-\x{2015}.-]{1,3}"
# Digits unbroken, in fours, or in American Express's three groups. Mistyped numbers match too.
_CARD = (
    rf"\d{{13,}}|\d{{4,}}({_GAP}\d{{4}}){{3,}}({_GAP}\d{{3}}\b|\d*)"
    rf"|\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}|\b[2-6]\d{{3}}({_GAP}\d{{4}}){{2}}{_GAP}\d{{1,3}}\b"
)
_EITHER = f"{_ADDRESS}|{_CARD}"
# Hexadecimal tokens, and long numbers that begin as no bank's card does, such as times.
_OTHER_ID = r"(?i)^([\da-f]{8}(-?[\da-f]{4}){6,}|[01]\d*)$"
_LUHN_DOUBLES = np.array([0, 2, 4, 6, 8, 1, 3, 5, 7, 9])


def with_placeholders(text: Any) -> Any:
    """Replaces each address and card number with a fixed word, in an Arrow array or a tensor."""
    if isinstance(text, pa.Array) and not strings.matches(text, _EITHER).true_count:
        return text
    return strings.replace(strings.replace(text, _ADDRESS, " emailaddress "), _CARD, " cardnumber ")


def is_private(values: pa.Array) -> pa.Array:
    """Marks the values that contain an address or a card number."""
    has_match = strings.matches(values, _EITHER)
    if not has_match.true_count:
        return has_match
    return pc.and_not(has_match, strings.matches(values, _OTHER_ID))


def is_card(text: Any) -> Any:
    return strings.matches(text, f"^({_CARD})$")


def normalised(text: Any) -> Any:
    """Puts an address in lower case, and removes the gaps from a card number."""
    text = strings.lower(text)
    cards = is_card(text)
    digits = strings.replace(strings.where(cards, text, ""), r"\D", "")
    return strings.where(cards, digits, text)


def are_cards(numbers: Floats) -> NDArray[np.bool_]:
    """Marks the numbers that have 13 to 16 digits and begin as card numbers do.

    Amounts also reach 13 or 14 digits, so those count only if nearly all pass Luhn's check.
    """
    is_match = (numbers >= 2e12) & (numbers < 7e15)
    if not is_match.any():
        return is_match
    candidates = numbers[is_match]
    digits = candidates.astype(np.int64)[:, None] // 10 ** np.arange(16) % 10
    first_digit = candidates // 10 ** np.floor(np.log10(candidates))
    is_shaped = (candidates % 1 == 0) & (first_digit >= 2) & (first_digit <= 6)
    passes_luhn = (digits[:, ::2].sum(1) + _LUHN_DOUBLES[digits[:, 1::2]].sum(1)) % 10 == 0
    are_checked = passes_luhn[is_shaped].sum() >= 0.9 * is_shaped.sum()
    is_match[is_match] = is_shaped & (are_checked | (candidates >= 2e14))
    return is_match
