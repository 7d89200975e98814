"""Reads a pretrained model's tokenizer."""

import tokenizers

from kh_jax.backbones import hub
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import SpecialTokens, Tokenizer, with_prefix_space

_CONVERTED = ("spiece.model", "sentencepiece.bpe.model", "merges.txt")


def read_tokenizer(name: str, special: SpecialTokens | None = None) -> Tokenizer:
    return Tokenizer(with_prefix_space(definition_of(name)), special)


def definition_of(name: str) -> str:
    """The text of the model's tokenizer.json, as its makers use it."""
    if file := hub.find_file(name, "tokenizer.json"):
        return file.read_text("utf-8")
    if file := hub.find_file(name, "vocab.txt"):
        settings = hub.read_json(name, "tokenizer_config.json") or {}
        pieces = tokenizers.BertWordPieceTokenizer(
            str(file),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
        )
        return pieces.to_str()
    if any(hub.find_file(name, file) for file in _CONVERTED):
        # transformers takes seconds to import, so it is called only where a conversion is needed.
        import transformers

        return transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()
    raise UserError(f"{name} has no tokenizer: it needs tokenizer.json, vocab.txt, {', '.join(_CONVERTED)}.")
