"""Tensor2Tensor's subword vocabulary, which no `tokenizer.json` can express.

Text is cut into runs of letters and digits, and runs of everything else. One space between two words is left
out. Each run gets a closing "_", and is then cut into the longest subwords that the vocabulary has. A
character that the vocabulary lacks is written as its number, so there is no unknown token.
"""

import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Encoded, SpecialTokens, Tokenizer

DEFINITION_START = '{"tensor2tensor_subwords": '
_RUN = re.compile(r"[^\W_]+|[\W_]+")
_ESCAPED = re.compile(r"\\(u|\\|[0-9]+;)")
_ESCAPES = {"\\": "\\\\", "_": "\\u"}
_ESCAPE_CHARACTERS = frozenset("\\_u;0123456789")
_CACHED_RUNS = 1 << 16


def subwords_definition(subwords: Sequence[str]) -> str:
    """What a run or an export stores in the place of a `tokenizer.json`."""
    return f"{DEFINITION_START}{json.dumps(list(subwords))}}}"


class SubwordTokenizer(Tokenizer):
    """Padding, id 0, also stands for the start token and the unknown one. The end token is id 1."""

    kind, keeps_spaces, cased, marks_word_ends = "Subwords", True, True, True
    start, end, unknown = 0, 1, 0

    def __init__(self, definition: str, special: SpecialTokens | None = None) -> None:
        self.definition = definition
        (self._subwords,) = json.loads(definition).values()
        self._ids = {subword: id_ for id_, subword in enumerate(self._subwords)}
        if not self._ids.keys() >= _ESCAPE_CHARACTERS:
            raise UserError(
                "This is no subword vocabulary of Tensor2Tensor's: it lacks a digit or an escape."
            )
        self._alphabet, self._longest = set("".join(self._subwords)) - {"\n"}, max(map(len, self._subwords))
        self.tokens = SpecialTokens(self._subwords[0], self._subwords[1], self._subwords[0], opens=False)
        self.special, self.size, self.opening = frozenset((self.start, self.end)), len(self._subwords), []
        self._cut = functools.lru_cache(_CACHED_RUNS)(self._cut_run)

    def normalize(self, text: str) -> str:
        return text

    def _cut_run(self, run: str) -> Encoded:
        """Offsets are within the run. A closing "_" that stands alone gets the run's last character."""
        parts = [_ESCAPES.get(c) or (c if c in self._alphabet else f"\\{ord(c)};") for c in run]
        escaped = "".join(parts) + "_"
        places = [place for place, part in enumerate(parts) for _ in part] + [len(run) - 1]
        found, start = Encoded([], []), 0
        while start < len(escaped):
            ends = range(min(len(escaped), start + self._longest), start, -1)
            if (end := next((end for end in ends if escaped[start:end] in self._ids), None)) is None:
                raise UserError(f"The subword vocabulary is damaged: it lacks {escaped[start]!r} by itself.")
            found.ids.append(self._ids[escaped[start:end]])
            found.offsets.append((places[start], places[end - 1] + 1))
            start = end
        return found

    def _runs(self, text: str) -> Iterator[tuple[int, Encoded]]:
        for run in _RUN.finditer(text):
            if run[0] != " " or run.start() in (0, len(text) - 1):
                yield run.start(), self._cut(run[0])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[id_ for _, cut in self._runs(text) for id_ in cut.ids] for text in texts]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        offsets = (
            [(at + start, at + end) for at, cut in self._runs(text) for start, end in cut.offsets]
            for text in texts
        )
        return list(map(Encoded, self.encode(texts), offsets))

    def piece_bytes(self, id_: int) -> bytes:
        """A token's UTF-8, before a space if it closes a word."""
        subword = self._subwords[id_] if 0 <= id_ < self.size else ""
        text = _unescaped(subword.removesuffix("_"))
        closes_word = subword.endswith("_") and (text[-1:].isalnum() or not text)
        return (text + " " if closes_word else text).encode(errors="replace")

    def first_pieces(self, ids: Sequence[int]) -> list[int]:
        return [
            id_
            for before, id_ in zip([self.end, *ids], ids, strict=False)
            if self._subwords[before].endswith("_")
        ]

    def decode(self, ids: Iterable[int], extra_words: Sequence[str] = ()) -> str:
        joined = "".join(self._subwords[id_] for id_ in ids if self.end < id_ < self.size)
        text = ""
        for run in filter(None, map(_unescaped, joined.split("_"))):
            text += f" {run}" if text[-1:].isalnum() and run[0].isalnum() else run
        return " ".join(text.split())

    def ids_by_token(self) -> dict[str, int]:
        return dict(self._ids)


def _unescaped(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        if not match[1].endswith(";"):
            return "_" if match[1] == "u" else "\\"
        number = int(match[1][:-1])
        return chr(number) if number <= sys.maxunicode and not 0xD800 <= number <= 0xDFFF else "\ufffd"

    return _ESCAPED.sub(character, text)
