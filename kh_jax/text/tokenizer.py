"""One interface to WordPiece, SentencePiece, byte-level BPE and whole-word tokenizers."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers

from kh_jax.errors import UserError


class SpecialTokens(NamedTuple):
    """`start` is the decoder's first input. If `encoder_adds_start` is true, the encoder's input begins with
    it too."""

    start: str
    end: str
    unknown: str
    encoder_adds_start: bool


# The special tokens of each kind of tokenizer. They are used if the model family names none, or names some
# that the vocabulary lacks.
_DEFAULT_SPECIAL_TOKENS = {
    "WordPiece": SpecialTokens("[CLS]", "[SEP]", "[UNK]", encoder_adds_start=True),
    "Unigram": SpecialTokens("<pad>", "</s>", "<unk>", encoder_adds_start=False),
    "BPE": SpecialTokens("<s>", "</s>", "<unk>", encoder_adds_start=True),
    "WordLevel": SpecialTokens("<s>", "</s>", "<unk>", encoder_adds_start=False),
}
# Byte-level BPE writes a byte as itself if that is printable, and else as a letter from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_BY_CODE_POINT = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def with_prefix_space(definition: str) -> str:
    """Returns `definition`, changed so that a byte-level tokenizer puts a space before the first word.

    The other kinds already do. A keyphrase then has the same tokens at any position in a headline.
    """
    if '"ByteLevel"' not in definition:
        return definition
    parts = json.loads(definition)
    if (parts.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
        parts["pre_tokenizer"]["add_prefix_space"] = True
    return json.dumps(parts, ensure_ascii=False)


class Encoded(NamedTuple):
    """Token ids, and each token's (start, end) character offsets in the text."""

    ids: list[int]
    offsets: list[tuple[int, int]]


class Tokenizer:
    """Wraps a Hugging Face tokenizer. A "[SEP]" or "</s>" in a user's text never becomes that special token.

    Attributes:
        definition: the text of its `tokenizer.json`.
        kind: the name of its model: "WordPiece", "Unigram", "BPE" or "WordLevel".
        start, end, unknown: the ids of the special tokens, whose text is in `tokens`.
        special: the ids of all special tokens.
        size: the size of the vocabulary.
        opening: the ids that come before the encoder's input, either `[start]` or none.
        keeps_spaces: whether decoding restores the text's spacing. If not, `detokenize.restore` does it.
        cased: whether it distinguishes upper from lower case.
    """

    # Whether tokens mark the end of a word, as Tensor2Tensor's do. All other kinds mark its start.
    marks_word_ends = False

    def __init__(self, definition: str, special: SpecialTokens | None = None) -> None:
        self.definition = definition
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises plain exceptions.
            raise UserError(f"The tokenizer.json cannot be read: {error}.") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self.kind = type(self._tokenizer.model).__name__
        for tokens in filter(None, (special, _DEFAULT_SPECIAL_TOKENS.get(self.kind))):
            ids = [id_ for id_ in map(self._tokenizer.token_to_id, tokens[:3]) if id_ is not None]
            if len(ids) == 3:
                break
        else:
            raise UserError(f"This {self.kind} tokenizer lacks a start, an end or an unknown token.")
        self.tokens, (self.start, self.end, self.unknown) = tokens, ids
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(
            [self.start, self.end, self.unknown, *(id_ for id_, token in added.items() if token.special)]
        )
        self.size: int = self._tokenizer.get_vocab_size()
        self.opening = [self.start] if self.tokens.encoder_adds_start else []
        self.keeps_spaces = self.kind in ("Unigram", "BPE")
        self._byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self.cased = self.normalize("A") != self.normalize("a")

    @property
    def masks_digits(self) -> bool:
        return "7" not in self.normalize("7")

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, without start or end tokens."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._without_special_ids(encoding.ids) for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [Encoded(self._without_special_ids(encoding.ids), encoding.offsets) for encoding in encodings]

    def _without_special_ids(self, ids: list[int]) -> list[int]:
        if self.special.isdisjoint(ids):
            return ids
        return [self.unknown if id_ in self.special else id_ for id_ in ids]

    def piece_bytes(self, id_: int) -> bytes:
        """Returns a token's UTF-8 bytes, preceded by a space if it starts a word.

        The bytes may be only part of a character. An id outside the vocabulary gives b"".
        """
        token = self._tokenizer.id_to_token(id_) or ""
        if self._byte_level:
            return token.translate(_BYTE_BY_CODE_POINT).encode("latin-1", "ignore")
        if self.keeps_spaces:
            one_byte = token.startswith("<0x") and re.fullmatch("<0x([0-9A-F]{2})>", token)
            return bytes.fromhex(one_byte[1]) if one_byte else token.replace("▁", " ").encode()
        if self.kind == "WordPiece" and token.startswith("##") and len(token) > 2:
            return token[2:].encode()
        return f" {token}".encode() if token else b""

    def piece(self, id_: int) -> str:
        return self.piece_bytes(id_).decode(errors="replace")

    def word_start_ids(self, ids: Sequence[int]) -> list[int]:
        """Returns those of `ids` that start a word."""
        return [id_ for id_ in ids if self.piece(id_).startswith(" ")]

    def decode(self, ids: Iterable[int], extra_words: Sequence[str] = ()) -> str:
        """Returns the text of `ids`, skipping padding and all special tokens but the unknown one.

        The id `size + i` stands for `extra_words[i]`, a word that a copy model took from the article.
        """
        extra = dict(enumerate((f" {word}".encode() for word in extra_words), self.size))
        pieces = (
            extra.get(id_) or self.piece_bytes(id_)
            for id_ in ids
            if id_ >= 0 and (id_ == self.unknown or id_ not in self.special)
        )
        return " ".join(b"".join(pieces).decode(errors="replace").split())

    def ids_by_token(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __reduce__(self) -> tuple:
        return type(self), (self.definition, self.tokens)
