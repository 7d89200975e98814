"""Streams bytes and text from a file, an object store or standard input, decompressing and decoding them."""

import codecs
import contextlib
import functools
import gzip
import io
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

import chardet

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading.rows import MAX_COMPRESSION_RATIO, MAX_LINE_CHARACTERS, MAX_UNPACKED_BYTES
from kh_jax.reading.stray_bytes import is_damaged_utf8, without_utf8_lines

log = logging.getLogger(__name__)

HEAD_BYTES = 1 << 18
_TAR_MAGIC = (b"ustar\x0000", b"ustar  \0")
_ENCODING_WARNING = (
    "%s, line %d is not UTF-8, so the file is read as %s. If letters come out wrong, use --encoding."
)
# Maps the surrogates for bytes that a Windows code page leaves undefined to the control characters that ftfy
# expects in their place.
_SURROGATE_TO_CONTROL = {0xDC00 + byte: byte for byte in range(0x80, 0xA0)}
# An invalid byte is decoded as a surrogate, which `stray_bytes` later repairs or reports.
codecs.register_error("stray", lambda e: (chr(0xDC00 + e.object[e.start]), e.end))  # type: ignore


class Stream(io.RawIOBase):
    """A binary stream whose first bytes can be inspected as `head` without consuming them, even from a pipe.

    `encoding` is the user's choice, or None to detect it. `packed` is the compressed stream that `file`
    decompresses, if any.
    """

    def __init__(self, name: str, file: Any, encoding: str | None, packed: "Stream | None" = None) -> None:
        self.name, self.encoding, self.packed, self.bytes_read, self._file = name, encoding, packed, 0, file
        self.head = self._read_file(HEAD_BYTES)
        self._unread_head, self.is_tar = io.BytesIO(self.head), self.head[257:265] in _TAR_MAGIC

    def _read_file(self, size: int) -> bytes:
        try:
            self.bytes_read += len(data := self._file.read(size))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged(self.name, error) from None
        check_unpacked_size(self.name, self.bytes_read, (self.packed or self).bytes_read)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread_head.read(len(buffer)) or self._read_file(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def unpacked(self) -> "Stream":
        """Returns a decompressing stream if the content is gzip, whatever its name, or else this one."""
        if not self.head.startswith(b"\x1f\x8b"):
            return self
        # Most files that exceed the size limit already do so within their head, so refuse those early.
        with contextlib.suppress(zlib.error):
            size = len(zlib.decompressobj(31).decompress(self.head, MAX_UNPACKED_BYTES + 1))
            check_unpacked_size(self.name, size, len(self.head))
        return Stream(self.name, gzip.GzipFile(fileobj=io.BufferedReader(self)), self.encoding, self)

    @functools.cached_property
    def guess(self) -> Any:
        """What chardet detects in the head: its `encoding`, `confidence` and `mime_type`."""
        return _detect(self.head)

    @functools.cached_property
    def legacy_encoding(self) -> str | None:
        """The guessed encoding, if the user named none and the file is not Unicode."""
        guess = self.guess["encoding"] or "ascii"
        is_unicode = guess.lower().startswith(("ascii", "utf")) or is_damaged_utf8(self.head)
        return None if self.encoding or is_unicode else _detect(without_utf8_lines(self.head))["encoding"]

    def text(self, *, only_head: bool = False, newline: str | None = None) -> IO[str]:
        """Returns the decoded stream. All of a user's files are decoded here. `newline` is as for `open`."""
        guess = self.guess["encoding"] or ""
        guess = self.legacy_encoding or (guess if guess.lower().startswith("utf") else "utf-8")
        if self.legacy_encoding and not only_head:
            before = self.head.decode(errors="replace").partition("\ufffd")[0]
            log.warning(_ENCODING_WARNING, self.name, before.count("\n") + 1, guess)
        source = io.BytesIO(self.head) if only_head else io.BufferedReader(self, HEAD_BYTES)
        try:
            return io.TextIOWrapper(source, self.encoding or guess, "stray", newline)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1251.") from None

    def lines(self, *, has_header: bool = False) -> Iterator[str]:
        """Yields the lines, with their endings normalised to "\\n".

        A lone carriage return ends a line only in a file that has no line feed, or whose header row ends with
        one. Excel for Mac ends rows with CR, and uses LF for line breaks inside a cell.
        """
        head = self.text(only_head=True, newline="").read()
        ends_at_cr = re.match(r"[^\r\n]*+\r++(?!\n)", head) and (has_header or "\n" not in head)
        text = self.text(newline=None if ends_at_cr else "\n")
        for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{self.name}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Put each article on a line of its own."
                )
            if line.endswith(("\r\n", "\r")):
                line = line.rstrip("\r\n") + "\n"
            if self.legacy_encoding and not line.isascii():
                import ftfy

                # Some rows may have been added in UTF-8.
                line = ftfy.fix_encoding(line.translate(_SURROGATE_TO_CONTROL))
            # Files joined with `cat` have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
            yield line.strip("\ufeff\x1a")


def _detect(data: bytes) -> Any:
    """Runs chardet. Of the Mac encodings it considers only Mac Roman, in which Excel for Mac saves CSV.

    The others are rare, and are easily confused with the Windows code pages.
    """
    return chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC,
        exclude_encodings=("mac-cyrillic", "mac-greek", "mac-iceland", "mac-latin2", "mac-turkish"),
        prefer_superset=False,
    )


def damaged(name: str, error: Exception) -> UserError:
    return UserError(f"{name} is damaged or cut short ({error}). Fetch it again.")


def check_unpacked_size(name: str, decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raises UserError for a decompression bomb."""
    if decompressed_bytes > max(MAX_UNPACKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise UserError(
            f"{name} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which real articles never do. "
            "If you trust it, unpack it yourself first."
        )


@contextlib.contextmanager
def open_stream(location: str, encoding: str | None) -> Iterator[Stream]:
    if location == "-":  # In notebooks and tests, `sys.stdin` may be a text stream with no `buffer`.
        binary = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
        yield Stream("standard input", binary, encoding).unpacked()
    else:
        with storage.path(location).open("rb") as file:
            yield Stream(location, file, encoding).unpacked()
