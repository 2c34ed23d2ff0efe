"""Random numbers that depend only on a seed and a row's id, so any worker gets the same."""

import numpy as np
from numpy.typing import NDArray


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014), a bijection on 64 bits."""
    mixed = values >> np.uint64(30)  # In place from here, which takes half the time.
    mixed ^= values
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    shifted = mixed >> np.uint64(27)
    mixed ^= shifted
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= np.right_shift(mixed, np.uint64(31), out=shifted)
    return mixed


def _keys(seed: int, count: int) -> NDArray[np.uint64]:
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).astype(np.uint64)


def priorities(ids: NDArray[np.integer], seed: int) -> NDArray[np.uint64]:
    """Returns a uniform 64-bit number for each id. Different ids never tie."""
    first, second = _keys(seed, 2)
    return mix(mix(ids.astype(np.uint64) ^ first) + second)


def shuffled_positions(rows: NDArray[np.integer], total: int, seed: int) -> NDArray[np.int64]:
    """Returns each row's position in a seeded shuffle of `total` rows, without building it.

    A Feistel network permutes the next power of two; results past the end go through it again
    (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    """
    bits = max((total - 1).bit_length(), 2)
    low_bits = bits // 2
    # Each round's function takes only half the bits, so it is small enough to precompute.
    tables, widths = [], (low_bits, bits - low_bits)
    for key in _keys(seed, 6):
        outputs = mix(np.arange(1 << widths[0], dtype=np.uint64) + key)
        tables.append(outputs.view(np.int64) & ((1 << widths[1]) - 1))
        widths = widths[::-1]

    def permute(values: NDArray[np.int64]) -> NDArray[np.int64]:
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for table in tables:
            high ^= table.take(low)
            high, low = low, high
        return (high << low_bits) | low

    positions = permute(rows.astype(np.int64, copy=False))
    outside = np.flatnonzero(positions >= total)
    while len(outside):
        positions[outside] = again = permute(positions[outside])
        outside = outside[again >= total]
    return positions
