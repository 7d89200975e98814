"""Tensor2Tensor's subword tokenizer, which a `tokenizer.json` cannot express.

Text is split into runs of letters and digits, and runs of everything else. A single space between two words
is dropped. Each run gets a closing "_", and is then split greedily into the longest subwords in the
vocabulary. A character that the vocabulary lacks is escaped as its code point, so there is no unknown token.
"""

import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Encoded, SpecialTokens, Tokenizer

SUBWORDS_DEFINITION_PREFIX = '{"tensor2tensor_subwords": '
_RUN = re.compile(r"[^\W_]+|[\W_]+")
# The escapes: "\u" for an underscore, "\\" for a backslash, and "\233;" for the code point 233.
_ESCAPED = re.compile(r"\\(u|\\|[0-9]+;)")
_ESCAPES = {"\\": "\\\\", "_": "\\u"}
_ESCAPE_CHARACTERS = frozenset("\\_u;0123456789")
_CACHED_RUNS = 1 << 16


def subwords_definition(subwords: Sequence[str]) -> str:
    """Returns the text that a run or an export stores instead of a `tokenizer.json`."""
    return f"{SUBWORDS_DEFINITION_PREFIX}{json.dumps(list(subwords))}}}"


class SubwordTokenizer(Tokenizer):
    """Id 0 is padding, and also serves as the start and unknown tokens. Id 1 is the end token.

    No start token comes before the encoder's input, so `tokens.encoder_adds_start` is False and `opening` is
    empty.
    """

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
        self._alphabet, self._max_subword_length = (
            set("".join(self._subwords)) - {"\n"},
            max(map(len, self._subwords)),
        )
        self.tokens = SpecialTokens(
            self._subwords[0], self._subwords[1], self._subwords[0], encoder_adds_start=False
        )
        self.special, self.size, self.opening = frozenset((self.start, self.end)), len(self._subwords), []
        self._encode_run = functools.lru_cache(_CACHED_RUNS)(self._encode_run_uncached)

    def normalize(self, text: str) -> str:
        return text

    def _encode_run_uncached(self, run: str) -> Encoded:
        """Encodes one run, with offsets into it. If the closing "_" is a token by itself, it gets the offsets
        of the run's last character."""
        parts = [
            _ESCAPES.get(char) or (char if char in self._alphabet else f"\\{ord(char)};") for char in run
        ]
        escaped = "".join(parts) + "_"
        positions = [position for position, part in enumerate(parts) for _ in part] + [len(run) - 1]
        encoded, start = Encoded([], []), 0
        while start < len(escaped):
            ends = range(min(len(escaped), start + self._max_subword_length), start, -1)
            if (end := next((end for end in ends if escaped[start:end] in self._ids), None)) is None:
                raise UserError(f"The subword vocabulary is damaged: it lacks {escaped[start]!r} by itself.")
            encoded.ids.append(self._ids[escaped[start:end]])
            encoded.offsets.append((positions[start], positions[end - 1] + 1))
            start = end
        return encoded

    def _runs(self, text: str) -> Iterator[tuple[int, Encoded]]:
        for run in _RUN.finditer(text):
            if run[0] != " " or run.start() in (0, len(text) - 1):
                yield run.start(), self._encode_run(run[0])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[id_ for _, encoded in self._runs(text) for id_ in encoded.ids] for text in texts]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        offsets = (
            [
                (run_start + start, run_start + end)
                for run_start, encoded in self._runs(text)
                for start, end in encoded.offsets
            ]
            for text in texts
        )
        return list(map(Encoded, self.encode(texts), offsets))

    def piece_bytes(self, id_: int) -> bytes:
        """Returns a token's UTF-8 bytes, followed by a space if it ends a word."""
        subword = self._subwords[id_] if 0 <= id_ < self.size else ""
        text = _unescaped(subword.removesuffix("_"))
        closes_word = subword.endswith("_") and (text[-1:].isalnum() or not text)
        return (text + " " if closes_word else text).encode(errors="replace")

    def word_start_ids(self, ids: Sequence[int]) -> list[int]:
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
