"""What a notebook shows, and what it is spared."""

import contextlib
import dataclasses
import html
import logging
import os
import warnings
from collections.abc import Iterator

from estrata import logging as notices
from estrata.process.environment import variables

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the libraries' notices for a while, and then leaves logging as it was."""
    root, tensorflow = logging.getLogger(), logging.getLogger("tensorflow")
    with contextlib.ExitStack() as stack:
        stack.enter_context(variables({_LOG_LEVEL: os.environ.get(_LOG_LEVEL, "3")}))
        stack.enter_context(warnings.catch_warnings())
        notices.hide_googles()
        warnings.filterwarnings("ignore", "IProgress not found")
        if not root.handlers:  # Beam logs to the root, which would then keep a handler for good.
            root.addHandler(handler := logging.StreamHandler())
            handler.addFilter(notices.is_error)
            stack.callback(root.removeHandler, handler)
        if notices.is_error not in tensorflow.filters:
            tensorflow.addFilter(notices.is_error)
            stack.callback(tensorflow.removeFilter, notices.is_error)
        yield


@dataclasses.dataclass(frozen=True)
class Page:
    """Shown in a frame of its own, so that its styles stay out of the notebook."""

    path: str
    text: str = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 80vh; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.text)}"></iframe>'
