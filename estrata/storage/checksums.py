"""CRC32C, the checksum that Cloud Storage keeps of every object."""

from typing import IO

import google_crc32c


def crc32c(file: IO[bytes]) -> bytes:
    """Reads a whole file, and returns its checksum as four big-endian bytes."""
    checksum = google_crc32c.Checksum()
    file.seek(0)
    while block := file.read(1 << 22):
        checksum.update(block)
    return bytes(checksum.digest())
