"""One face for word pieces, sentence pieces, byte-level BPE and word vocabularies."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers

from kh_jax.errors import UserError


class SpecialTokens(NamedTuple):
    """`start` is the decoder's first input. If it `opens`, an article begins with it too."""

    start: str
    end: str
    unknown: str
    opens: bool


# For a tokenizer that no family speaks for, or that lacks its family's tokens.
_USUAL = {
    "WordPiece": SpecialTokens("[CLS]", "[SEP]", "[UNK]", opens=True),
    "Unigram": SpecialTokens("<pad>", "</s>", "<unk>", opens=False),
    "BPE": SpecialTokens("<s>", "</s>", "<unk>", opens=True),
    "WordLevel": SpecialTokens("<s>", "</s>", "<unk>", opens=False),
}
# Byte-level BPE writes a byte as itself if that is printable, and else as a letter from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def with_prefix_space(definition: str) -> str:
    """Makes a byte-level tokenizer put a space before the first word, as the other kinds do. A keyphrase then
    has the same tokens at any place in a headline."""
    if '"ByteLevel"' not in definition:
        return definition
    parts = json.loads(definition)
    if (parts.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
        parts["pre_tokenizer"]["add_prefix_space"] = True
    return json.dumps(parts, ensure_ascii=False)


class Encoded(NamedTuple):
    """Token ids, and each token's characters in the text."""

    ids: list[int]
    offsets: list[tuple[int, int]]


class Tokenizer:
    """Made from the text of a `tokenizer.json`. A user's "[SEP]" or "</s>" never becomes that token."""

    # Whether a token says that it closes a word. In all but Tensor2Tensor's, it says that it opens one.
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
        for tokens in filter(None, (special, _USUAL.get(self.kind))):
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
        self.opening = [self.start] if self.tokens.opens else []
        # The other kinds cut text at every mark, and `detokenize` must put it together again.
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
        """Ids without opening or closing tokens."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._plain(encoding.ids) for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [Encoded(self._plain(encoding.ids), encoding.offsets) for encoding in encodings]

    def _plain(self, ids: list[int]) -> list[int]:
        if self.special.isdisjoint(ids):
            return ids
        return [self.unknown if id_ in self.special else id_ for id_ in ids]

    def piece_bytes(self, id_: int) -> bytes:
        """A token's UTF-8, after a space if it opens a word. It may be a part of a character. Ids that the
        tokenizer lacks give nothing."""
        token = self._tokenizer.id_to_token(id_) or ""
        if self._byte_level:
            return token.translate(_BYTES).encode("latin-1", "ignore")
        if self.keeps_spaces:
            one_byte = token.startswith("<0x") and re.fullmatch("<0x([0-9A-F]{2})>", token)
            return bytes.fromhex(one_byte[1]) if one_byte else token.replace("▁", " ").encode()
        if self.kind == "WordPiece" and token.startswith("##") and len(token) > 2:
            return token[2:].encode()
        return (token and " " + token).encode()

    def piece(self, id_: int) -> str:
        return self.piece_bytes(id_).decode(errors="replace")

    def first_pieces(self, ids: Sequence[int]) -> list[int]:
        """Those that open a word."""
        return [id_ for id_ in ids if self.piece(id_).startswith(" ")]

    def decode(self, ids: Iterable[int], extra_words: Sequence[str] = ()) -> str:
        """Joins pieces into words. Ids past the vocabulary are places in `extra_words`."""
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
