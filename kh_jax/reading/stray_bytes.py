"""Bytes that a file's encoding lacks. They are decoded as surrogates, and cost one row at most."""

import logging
import re
from collections import Counter

log = logging.getLogger(__name__)

UNDECODABLE = "bytes that are not in the file's encoding; save it as UTF-8, or use --encoding"
_MENDED, _LISTED_ROWS = "rows with stray bytes, read as Windows-1252", 10
_BYTE = re.compile("[\udc80-\udcff]")
# Not a letter or mark pasted from Windows: a word of another code page, or a UTF-8 character cut short.
_GARBLED = re.compile(
    "[\udcc0-\udcff]{3}|[\udcc2\udcc3](?![A-Z])|\udce2\udc80|\udcf0\udc9f|[\udc81\udc8d\udc8f\udc90\udc9d]"
    "|[\u0370-\u1fff\u2e80-\ud7ff][\udc80-\udcff]|[\udc80-\udcff][\u0370-\u1fff\u2e80-\ud7ff]"
    "|[\udc80-\udcff]{4}"
)
# With Windows-1252's marks in text that was once read as Latin-1, and halves of emoji.
_STRAY = re.compile("[\x80-\x84\x86-\x9f\ud800-\udfff]")


def is_damaged_utf8(head: bytes) -> bool:
    """chardet rules UTF-8 out at the first bad byte. Text in other encodings forms a UTF-8 character now and
    then by chance, but not most of its characters, and hardly ever a whole line."""
    text = head.decode(errors="surrogateescape")
    bad = len(_BYTE.findall(text))
    sound = len(text) - len(text.encode("ascii", "ignore")) - bad
    is_sound = [not _BYTE.search(line) for line in re.split("[\r\n]", text) if not line.isascii()]
    return sound > 2 * bad or 10 * sum(is_sound) > len(is_sound)


def without_utf8_lines(head: bytes) -> bytes:
    """Rows that were added in UTF-8 would mislead the guess at the other rows' encoding."""
    lines = head.splitlines(keepends=True)
    return b"".join(
        line for line in lines if line.isascii() or _BYTE.search(line.decode(errors="surrogateescape"))
    )


def is_readable(text: str, where: str, changed: Counter[str]) -> bool:
    """Whether `text` has no stray bytes, or only some that `mended` can read. Those are reported."""
    if text.isascii() or not _BYTE.search(text):
        return True
    if _GARBLED.search(text):
        return False
    changed[_MENDED] += 1
    if changed[_MENDED] <= _LISTED_ROWS:
        log.warning("%s has stray bytes, which are read as Windows-1252.", where)
    return True


def mended(text: str) -> str:
    def as_windows(stray: re.Match[str]) -> str:
        is_byte = (code := ord(stray[0])) < 0x100 or 0xDC80 <= code <= 0xDCFF
        return bytes([code & 0xFF]).decode("cp1252", "replace") if is_byte else "\ufffd"

    return _STRAY.sub(as_windows, text)
