"""Reads a pretrained model's tokenizer."""

import tokenizers

from kh_jax.backbones import hub, tensor2tensor_folder
from kh_jax.errors import UserError
from kh_jax.text.subwords import SUBWORDS_DEFINITION_PREFIX, SubwordTokenizer, subwords_definition
from kh_jax.text.tokenizer import SpecialTokens, Tokenizer, with_prefix_space

# Tokenizer files that transformers can convert to a tokenizer.json.
_CONVERTIBLE_FILES = ("spiece.model", "sentencepiece.bpe.model", "merges.txt")


def read_tokenizer(name: str, special: SpecialTokens | None = None) -> Tokenizer:
    if tensor2tensor_folder.is_tensor2tensor_folder(name):
        return SubwordTokenizer(subwords_definition(tensor2tensor_folder.read_subwords(name)))
    return Tokenizer(with_prefix_space(read_tokenizer_json(name)), special)


def tokenizer_from_definition(definition: str, special: SpecialTokens | None) -> Tokenizer:
    """Builds the tokenizer from the definition that a run or an export has saved.

    The definition is either a tokenizer.json or, if it begins with `SUBWORDS_DEFINITION_PREFIX`, a
    Tensor2Tensor subword vocabulary.
    """
    return (SubwordTokenizer if definition.startswith(SUBWORDS_DEFINITION_PREFIX) else Tokenizer)(
        definition, special
    )


def read_tokenizer_json(name: str) -> str:
    """Returns the text of the model's tokenizer.json, converting from an older format if it has none."""
    if file := hub.find_file(name, "tokenizer.json"):
        return file.read_text("utf-8")
    if file := hub.find_file(name, "vocab.txt"):
        settings = hub.read_json(name, "tokenizer_config.json") or {}
        wordpiece = tokenizers.BertWordPieceTokenizer(
            str(file),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
        )
        return wordpiece.to_str()
    if any(hub.find_file(name, file) for file in _CONVERTIBLE_FILES):
        # transformers takes seconds to import, so it is called only where a conversion is needed.
        import transformers

        return transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()
    raise UserError(
        f"{name} has no tokenizer: it needs tokenizer.json, vocab.txt, {', '.join(_CONVERTIBLE_FILES)}."
    )
