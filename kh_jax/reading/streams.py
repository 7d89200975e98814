"""Bytes and text from a file, an object store or standard input, unpacked and decoded as they stream."""

import codecs
import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, MAX_PACKING_RATIO, MAX_UNPACKED_BYTES

HEAD_BYTES = 1 << 18
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class Stream(io.RawIOBase):
    """Shows its first bytes as `head` without using them up, which a pipe cannot do by itself."""

    def __init__(self, name: str, read: Callable[[int], bytes], packed: "Stream | None" = None) -> None:
        self.name = name
        self.bytes_read = 0
        self._read = read
        self._packed = packed
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := self._next(HEAD_BYTES - len(self.head))):
            self.head += more
        self._unread = self.head

    def _next(self, size: int) -> bytes:
        try:
            data = self._read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self.name} is damaged or cut short ({error}). Fetch it again.") from None
        self.bytes_read += len(data)
        if self._packed is not None:
            check_unpacked_size(self.name, self.bytes_read, self._packed.bytes_read)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unread:
            data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        else:
            data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @property
    def was_packed(self) -> bool:
        return self._packed is not None


def check_unpacked_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_PACKING_RATIO * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_PACKING_RATIO} times its size, which real articles never do. "
            "If you trust it, unpack it yourself first."
        )


def unpacked(name: str, file: IO[bytes]) -> Stream:
    """Gzip is known by its first bytes, whatever the file is called."""
    stream = Stream(name, file.read)
    if not stream.head.startswith(b"\x1f\x8b"):
        return stream
    return Stream(name, gzip.GzipFile(fileobj=io.BufferedReader(stream)).read, packed=stream)


@contextlib.contextmanager
def open_stream(location: str) -> Iterator[Stream]:
    if location == "-":
        # Notebooks and tests replace standard input with text that has no bytes beneath it.
        binary = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
        yield unpacked("standard input", binary)
        return
    with storage.path(location).open("rb") as file:
        yield unpacked(location, file)


def find_encoding(stream: Stream, given: str | None) -> str:
    head = stream.head
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if given:
        try:
            "".encode(given)
        except LookupError:
            raise UserError(f"--encoding {given} is unknown. Use a name such as utf-8 or cp1251.") from None
        return given
    if head[1::2].count(0) > len(head) / 8:
        return "utf-16-le"
    if head[::2].count(0) > len(head) / 8:
        return "utf-16-be"
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if invalid > valid and invalid > max(20, len(text) / 5):
        raise UserError(
            f"{stream.name} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, name its "
            "encoding with --encoding, such as --encoding cp1251."
        )
    return "cp1252" if invalid > valid else "utf-8"


def head_text(stream: Stream, encoding: str | None) -> str:
    text = stream.head.decode(find_encoding(stream, encoding), "ignore")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def open_text(stream: Stream, encoding: str | None) -> IO[str]:
    """Every kind of line end becomes "\\n". Stray bytes pass as surrogates, which cleaning mends."""
    encoding = find_encoding(stream, encoding)
    errors = "replace" if encoding.lower().startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(io.BufferedReader(stream, 1 << 18), encoding, errors)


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
