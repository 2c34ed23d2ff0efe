"""Detects a file's compression and binary format from its first bytes."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import google_crc32c
import pyarrow as pa

from estrata.data.files.remote import open_input
from estrata.errors import DataError

_HEAD_BYTES = 4096
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_MODULES: dict[str, Any] = {"gzip": gzip, "bzip2": bz2, "xz": lzma, "zlib": zlib}
_SIGNATURES = {
    "Parquet": rb"PAR1",
    "Avro": rb"Obj\x01",
    "ORC": rb"ORC",
    "Feather": rb"ARROW1|\xff\xff\xff\xff",
    "a spreadsheet": rb"\xd0\xcf\x11\xe0",
    "a SQLite database": rb"SQLite format 3",
    "HDF5 or NetCDF": rb"\x89HDF|CDF[\x01\x02\x05]",
    "a single NumPy array": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "a tar archive": rb"(?s).{257}ustar",
}
_CONTROL = re.compile(rb"[\x00\x02-\x08\x0e-\x19]")
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\x00\x00\xfe\xff|([ -~]\x00){4}|(\x00[ -~]){4}")


class Content(NamedTuple):
    compression: str | None
    head: bytes  # The first bytes, decompressed.
    members: list[str]  # The files in a zip archive.

    @property
    def is_tfrecord(self) -> bool:
        """Whether the file holds TFRecords, with a compression that TensorFlow reads."""
        return has_record_length(self.head) and self.compression in (None, "gzip", "zlib")

    @property
    def binary_kind(self) -> str | None:
        """The binary format's name. None for text, even if it starts like one ("ORCID", "ORC")."""
        if has_record_length(self.head):
            return "TFRecord"
        if not _CONTROL.search(self.head) or _WIDE_TEXT.match(self.head):
            return None
        if kind := _matching(_SIGNATURES, self.head):
            return kind
        is_stray = 100 * len(_CONTROL.findall(self.head)) <= len(self.head)  # At most 1%.
        return None if is_stray else "a binary file of an unknown kind"


def _matching(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in signatures.items() if re.match(pattern, head)), None)


def masked_crc(crc: Any) -> Any:
    """Masks a CRC-32C, or an array of them, as the TFRecord format requires."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def has_record_length(head: bytes) -> bool:
    """Whether `head` starts as TFRecords do: with a length, and that length's checksum."""
    return bool(head[8:12] == masked_crc(google_crc32c.value(head[:8])).to_bytes(4, "little"))


def _compression_of(head: bytes) -> str | None:
    """Detects the compression. A record's length can look like magic bytes, and "x^2" like zlib."""
    if has_record_length(head):
        return None
    with contextlib.suppress(zlib.error):
        unpacker = zlib.decompressobj()
        start = unpacker.decompress(head, 12)
        if has_record_length(start) or (unpacker.eof and not start):
            return "zlib"
    return _matching(_COMPRESSIONS, head)


def _members(archive: zipfile.ZipFile) -> list[str]:
    files = [name for name in archive.namelist() if not name.endswith("/")]
    return [name for name in files if not name.rpartition("/")[2].startswith(".")]


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):  # The disk or the store failed, not the file.
            raise
        raise DataError(f"{path} is truncated or damaged: {error}.") from None


def _unpacking(stream: IO[bytes], compression: str | None) -> Any:
    if compression == "zip":
        archive = zipfile.ZipFile(stream)
        return archive.open(_members(archive)[0])
    if compression == "zlib":  # Arrow's gzip reader takes zlib too.
        return pa.CompressedInputStream(stream, "gzip")
    if compression == "zstd":
        return pa.CompressedInputStream(stream, "zstd")
    return _MODULES[compression].open(stream) if compression else stream


@contextlib.contextmanager
def open_decompressed(path: str, compression: str | None) -> Iterator[IO[bytes]]:
    with (
        _reporting_damage(path),
        open_input(path) as stream,
        _unpacking(stream, compression) as unpacked,
    ):
        yield unpacked


def compress(data: bytes, compression: str | None, name: str) -> bytes:
    """Compresses a file called `name`. No timestamp is stored, so the bytes are repeatable."""
    if compression == "zip":
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(name.removesuffix(".zip")), data, zipfile.ZIP_DEFLATED)
        return file.getvalue()
    if compression in ("bzip2", "xz", "zlib"):
        return bytes(_MODULES[compression].compress(data))
    return pa.compress(data, compression, asbytes=True) if compression else data


def read_head(path: str) -> Content:
    with _reporting_damage(path), open_input(path) as stream:
        head = stream.read(_HEAD_BYTES)
        compression = _compression_of(head)
        if not compression:
            return Content(None, head, [])
        members = _members(zipfile.ZipFile(stream)) if compression == "zip" else []
        if compression == "zip" and len(members) != 1:
            return Content(compression, b"", members)
        stream.seek(0)
        with _unpacking(stream, compression) as unpacked:
            return Content(compression, unpacked.read(_HEAD_BYTES), members)
