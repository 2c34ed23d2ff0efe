"""Writes TensorBoard's event files to a bucket.

TensorFlow uploads the whole file at each flush, several times in a writer's first second, which
exceeds Cloud Storage's rate limit. So the file is written locally, and uploaded less often.
"""

import os
import tempfile
import time
from typing import Any

import tensorflow as tf

from estrata import storage

_FLUSH_SECS = 120  # The same as TensorFlow's own writer's.


class _SpooledWriter(tf.compat.v1.summary.FileWriter):
    def __init__(self, folder: str) -> None:
        self._folder, self._spool = folder, tempfile.TemporaryDirectory(prefix="estrata-events-")
        self._uploaded: dict[str, int] = {}
        self._flushed_at = time.monotonic()
        with tf.Graph().as_default():  # FileWriter cannot be created in eager mode.
            super().__init__(self._spool.name)

    def get_logdir(self) -> str:
        return self._folder

    def add_summary(self, summary: Any, global_step: int | None = None) -> None:
        super().add_summary(summary, global_step)
        if time.monotonic() - self._flushed_at > _FLUSH_SECS:
            self.flush()

    def flush(self) -> None:
        super().flush()
        self._flushed_at = time.monotonic()
        for name, stat in storage.stats_under(self._spool.name).items():
            if self._uploaded.get(name) != stat.size:
                storage.copy(os.path.join(self._spool.name, name), os.path.join(self._folder, name))
                self._uploaded[name] = stat.size

    def close(self) -> None:
        self.flush()
        super().close()


def spool(folder: str) -> None:
    """Makes every hook that writes summaries to a bucket's folder share one local file."""
    writers = tf.compat.v1.summary.FileWriterCache._cache  # It has no public way to add one.
    if storage.is_in_bucket(folder) and folder not in writers:
        writers[folder] = _SpooledWriter(folder)
