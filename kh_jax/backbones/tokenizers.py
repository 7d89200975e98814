"""Reads a pretrained model's tokenizer."""

import tokenizers

from kh_jax.backbones import hub
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer


def read_tokenizer(name: str) -> Tokenizer:
    if file := hub.find_file(name, "tokenizer.json"):
        return Tokenizer(file.read_text("utf-8"))
    if file := hub.find_file(name, "vocab.txt"):
        settings = hub.read_json(name, "tokenizer_config.json") or {}
        pieces = tokenizers.BertWordPieceTokenizer(
            str(file),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
        )
        return Tokenizer(pieces.to_str())
    if hub.find_file(name, "spiece.model"):
        # transformers takes seconds to import, so it is called only where a conversion is needed.
        import transformers

        return Tokenizer(transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    raise UserError(f"{name} has no tokenizer: it needs tokenizer.json, vocab.txt or spiece.model.")
