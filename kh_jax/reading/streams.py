"""Bytes and text from a file, an object store or standard input, unpacked and decoded as they stream."""

import codecs
import contextlib
import functools
import gzip
import io
import logging
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import chardet

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, MAX_PACKING_RATIO, MAX_UNPACKED_BYTES

HEAD_BYTES = 1 << 18


def _stray(error: Any) -> tuple[str, int]:
    """A byte that the encoding lacks passes as a surrogate, which cleaning mends and counts."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("stray", _stray)

log = logging.getLogger(__name__)


class Stream(io.RawIOBase):
    """Shows its first bytes as `head` without using them up, which a pipe cannot do by itself."""

    def __init__(self, name: str, read: Callable[[int], bytes], packed: "Stream | None" = None) -> None:
        self.name, self.packed, self.bytes_read, self._read, self.head = name, packed, 0, read, b""
        while len(self.head) < HEAD_BYTES and (more := self._next(HEAD_BYTES - len(self.head))):
            self.head += more
        self._unread = io.BytesIO(self.head)

    def _next(self, size: int) -> bytes:
        try:
            data = self._read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self.name} is damaged or cut short ({error}). Fetch it again.") from None
        self.bytes_read += len(data)
        check_unpacked_size(self.name, self.bytes_read, (self.packed or self).bytes_read)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @functools.cached_property
    def guess(self) -> Any:
        """The head's `encoding` and `mime_type`."""
        return chardet.detect(self.head, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=False)


def check_unpacked_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_PACKING_RATIO * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_PACKING_RATIO} times its size, which real articles never do. "
            "If you trust it, unpack it yourself first."
        )


def unpacked(name: str, file: IO[bytes]) -> Stream:
    """Gzip is known by its first bytes, whatever its name. They also show most that unpack past the limit."""
    stream = Stream(name, file.read)
    if not stream.head.startswith(b"\x1f\x8b"):
        return stream
    with contextlib.suppress(zlib.error):
        size = len(zlib.decompressobj(31).decompress(stream.head, MAX_UNPACKED_BYTES + 1))
        check_unpacked_size(name, size, len(stream.head))
    return Stream(name, gzip.GzipFile(fileobj=io.BufferedReader(stream)).read, packed=stream)


@contextlib.contextmanager
def open_stream(location: str) -> Iterator[Stream]:
    if location == "-":  # Notebooks and tests replace standard input with text that has no bytes beneath it.
        yield unpacked(
            "standard input", getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
        )
        return
    with storage.path(location).open("rb") as file:
        yield unpacked(location, file)


def open_text(stream: Stream, encoding: str | None, *, only_head: bool = False) -> IO[str]:
    """The one place where a user's bytes become text. Every kind of line end becomes "\\n"."""
    guess = (stream.guess["encoding"] or "ascii").replace("ascii", "utf-8")  # The rest may not be ASCII.
    if not (encoding or only_head or guess.lower().startswith("utf")):
        log.warning(
            "%s is not UTF-8, and is read as %s. If letters come out wrong, name its --encoding.",
            stream.name,
            guess,
        )
    source = io.BytesIO(stream.head) if only_head else io.BufferedReader(stream, HEAD_BYTES)
    try:
        return io.TextIOWrapper(source, encoding or guess, "stray")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Use a name such as utf-8 or cp1251.") from None


def lines(stream: Stream, encoding: str | None) -> Iterator[str]:
    text = open_text(stream, encoding)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{stream.name}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put each article on a line of its own."
            )
        # Files joined with `cat` carry marks in the middle, and DOS ends a file with Ctrl-Z.
        yield line.strip("\ufeff\x1a")
