"""Reads the next batch on a thread, while the caller works on the current one."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yields the same items and raises the same errors, in order, reading one item ahead."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as thread:
        next_item = thread.submit(next, remaining, _END)
        while (item := next_item.result()) is not _END:
            next_item = thread.submit(next, remaining, _END)
            yield item
