"""Makes `pandas_input_fn` work on pandas 3, whose string dtype TensorFlow does not know."""

import functools
from typing import Any


def accept_pandas_strings(feeding_functions: Any) -> None:
    enqueue = feeding_functions._enqueue_data

    @functools.wraps(enqueue)
    def enqueue_as_objects(data: Any, *arguments: Any, **keywords: Any) -> Any:
        if feeding_functions.HAS_PANDAS and isinstance(data, feeding_functions.pd.DataFrame):
            text = feeding_functions.pd.StringDtype
            names = [name for name, dtype in data.dtypes.items() if isinstance(dtype, text)]
            if names:
                data = data.astype(dict.fromkeys(names, object))
            if isinstance(data.index.dtype, text):
                data = data.set_axis(data.index.astype(object))
        return enqueue(data, *arguments, **keywords)

    feeding_functions._enqueue_data = enqueue_as_objects
