"""Handles stray bytes, which are bytes that are invalid in a file's encoding.

`streams` decodes them as the surrogates U+DC80 to U+DCFF instead of failing. Later they are either read as
Windows-1252 or cause their row to be skipped, so that the rest of the file stays usable.
"""

import logging
import re
from collections import Counter

log = logging.getLogger(__name__)

UNDECODABLE = "bytes that are not in the file's encoding; save it as UTF-8, or use --encoding"
_REPAIRED, _MAX_WARNINGS = "rows with stray bytes, read as Windows-1252", 10
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Stray bytes that cannot be a letter or mark pasted from Windows-1252: several in a row (a word in another
# code page), a truncated UTF-8 character, a byte that Windows-1252 lacks, or one next to a non-Latin letter.
_GARBLED = re.compile(
    "[\udcc0-\udcff]{3}|[\udcc2\udcc3](?![A-Z])|\udce2\udc80|\udcf0\udc9f|[\udc81\udc8d\udc8f\udc90\udc9d]"
    "|[\u0370-\u1fff\u2e80-\ud7ff][\udc80-\udcff]|[\udc80-\udcff][\u0370-\u1fff\u2e80-\ud7ff]"
    "|[\udc80-\udcff]{4}"
)
# Surrogates (stray bytes and halves of emoji), and the control characters that Windows-1252's punctuation
# turns into when it is read as Latin-1.
_REPAIRABLE = re.compile("[\x80-\x84\x86-\x9f\ud800-\udfff]")


def is_damaged_utf8(head: bytes) -> bool:
    """Whether `head` is UTF-8 with a few invalid bytes. chardet would rule UTF-8 out at the first of them.

    Text in another encoding sometimes forms a valid UTF-8 character by chance, but not for most of its
    characters, and hardly ever for a whole line.
    """
    text = head.decode(errors="surrogateescape")
    num_invalid = len(_STRAY_BYTE.findall(text))
    num_valid = len(text) - len(text.encode("ascii", "ignore")) - num_invalid
    line_is_valid = [not _STRAY_BYTE.search(line) for line in re.split("[\r\n]", text) if not line.isascii()]
    return num_valid > 2 * num_invalid or 10 * sum(line_is_valid) > len(line_is_valid)


def without_utf8_lines(head: bytes) -> bytes:
    """Removes the non-ASCII lines that are valid UTF-8, so that the other lines' encoding can be detected."""
    lines = head.splitlines(keepends=True)
    return b"".join(
        line for line in lines if line.isascii() or _STRAY_BYTE.search(line.decode(errors="surrogateescape"))
    )


def is_readable(text: str, where: str, changed: Counter[str]) -> bool:
    """Whether `text` has no stray bytes, or only repairable ones.

    A text that needs repair is logged with its location `where`, and counted in `changed`, which tallies the
    changes made to a file's rows by kind.
    """
    if text.isascii() or not _STRAY_BYTE.search(text):
        return True
    if _GARBLED.search(text):
        return False
    changed[_REPAIRED] += 1
    if changed[_REPAIRED] <= _MAX_WARNINGS:
        log.warning("%s has stray bytes, which are read as Windows-1252.", where)
    return True


def repair_stray_bytes(text: str) -> str:
    """Reads stray bytes and C1 control characters as Windows-1252. Other surrogates become U+FFFD."""

    def as_cp1252(stray: re.Match[str]) -> str:
        code = ord(stray[0])
        is_byte = code < 0x100 or 0xDC80 <= code <= 0xDCFF
        return bytes([code & 0xFF]).decode("cp1252", "replace") if is_byte else "\ufffd"

    return _REPAIRABLE.sub(as_cp1252, text)
