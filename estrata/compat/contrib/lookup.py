"""Lookup tables, with the names that contrib gave their arguments."""

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import lookup_ops

from estrata.compat.contrib.signatures import Redeclared

_RENAMED_ARGS = {"vocabulary_list": "mapping"}
index_table_from_tensor = Redeclared(lookup_ops.index_table_from_tensor, _RENAMED_ARGS)
index_to_string_table_from_tensor = Redeclared(
    lookup_ops.index_to_string_table_from_tensor, _RENAMED_ARGS
)
string_to_index_table_from_tensor = Redeclared(index_table_from_tensor, without=["dtype"])
string_to_index_table_from_file = Redeclared(
    lookup_ops.index_table_from_file, without=["key_dtype"]
)


class HashTable(tf.lookup.StaticHashTable):
    def __init__(
        self,
        initializer: Any,
        default_value: Any,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        # `shared_name` no longer shares the table. It is immutable, so copies behave the same.
        super().__init__(initializer, default_value, name or shared_name)

    @property
    def init(self) -> tf.Operation:
        return self.initializer


def string_to_index(
    tensor: Any, mapping: Any, default_value: int = -1, name: str | None = None
) -> Any:
    return index_table_from_tensor(mapping, 0, default_value, name=name).lookup(tensor)


def index_to_string(
    tensor: Any, mapping: Any, default_value: str = "UNK", name: str | None = None
) -> Any:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)
