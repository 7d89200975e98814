"""Exports a model as a folder that Hugging Face transformers can load without kh_jax."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import normalizers, processors

from kh_jax import storage
from kh_jax.backbones.t5 import T5
from kh_jax.config.sections import Config
from kh_jax.decoding.token_table import make_table
from kh_jax.errors import UserError
from kh_jax.export.local_paths import without_local_paths
from kh_jax.export.model_card import model_card
from kh_jax.inference.saved_model import WEIGHTS, SavedModel
from kh_jax.models.transformer.backbone import TransformersModel
from kh_jax.models.transformer.generator import Transformer
from kh_jax.storage.file_names import TOKENIZER
from kh_jax.text.passages import lead_and_passage
from kh_jax.text.stand_ins import StandIns

# Latin letters, punctuation and signs. If the vocabulary lacks one of these, the exported tokenizer replaces
# it with an ASCII stand-in, such as "o" for "ø".
_COMMON_CHARACTERS = (range(0x21, 0x7F), range(0xA1, 0x180), range(0x2010, 0x2045), range(0x2212, 0x2213))


def write_for_transformers(saved: SavedModel, out: storage.PathLike) -> None:
    saved = without_local_paths(saved)
    converted, tokenizer, config = _to_transformers_layout(saved), saved.tokenizer, saved.config
    assert config.backbone
    prefix_length, decoding = config.backbone.resolved_family.decoder_prefix_length, config.decoding
    pad_token = next(
        (token for token in ("<pad>", "[PAD]") if token in tokenizer.ids_by_token()), tokenizer.tokens.end
    )
    # A decoder with a prefix, such as BART's, reads the end token and then the start token before its text.
    special_ids = {
        "decoder_start_token_id": tokenizer.end if prefix_length else tokenizer.start,
        "bos_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
        "pad_token_id": tokenizer.ids_by_token()[pad_token],
    }
    # These are the tokens that decoding never generates, such as padding, sentinels and control characters.
    banned = np.flatnonzero(make_table(tokenizer, config.backbone.vocabulary_size).banned).tolist()
    generation = {
        **special_ids,
        **({"forced_bos_token_id": tokenizer.start} if prefix_length else {}),
        "forced_eos_token_id": tokenizer.end,
        "suppress_tokens": [id_ for id_ in banned if not prefix_length or id_ != tokenizer.start],
        "max_new_tokens": prefix_length + decoding.max_tokens,
        "min_new_tokens": prefix_length + decoding.min_words,
        "num_beams": decoding.beam,
        "no_repeat_ngram_size": decoding.no_repeat_ngram,
    }
    # The generic class loads tokenizer.json as it is, whereas a model family's own class would rebuild it.
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "bos_token": tokenizer.tokens.start,
        "eos_token": tokenizer.tokens.end,
        "unk_token": tokenizer.tokens.unknown,
        "pad_token": pad_token,
    }
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in converted.tensors.items()}
    with storage.new_folder(out, "config.json") as folder:
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        _write_tokenizer(saved, folder / TOKENIZER)
        storage.write_json(folder / "tokenizer_config.json", tokenizer_config)
        storage.write_json(folder / "generation_config.json", generation)
        storage.write_json(
            folder / "config.json", converted.config | special_ids | {"is_encoder_decoder": True}
        )
        # `tokenizer.opening` holds the start token if the encoder's input begins with one, and else is empty.
        (folder / "README.md").write_text(model_card(saved, _usage(config, bool(tokenizer.opening))), "utf-8")


def _to_transformers_layout(saved: SavedModel) -> TransformersModel:
    """Returns the config and tensors in transformers' layout, or raises UserError if there is none."""
    model, features = saved.config.model, saved.config.features
    if type(model) is not Transformer:
        lacking = f"no {type(model).__name__} model"
    elif model.fusion.reads_keyphrase:
        lacking = "no decoder that reads a keyphrase beside the article"
    elif model.copy:
        lacking = "no copy head"
    elif model.prompt and features.first_pieces_only:
        lacking = "no tokenizer that keeps only the first piece of each word"
    elif not isinstance(model.backbone.activation, str):
        lacking = "no activation of your own"
    elif converted := model.backbone.resolved_family.to_transformers(model.backbone, saved.weights):
        return converted
    else:
        lacking = f"no blocks like this {model.backbone.family!r} backbone's"
    raise UserError(
        f"transformers cannot express this model: it has {lacking}. Train runs/headlines, or else "
        "models/prompt or models/base with --gin Transformer.copy=False on a T5, BART, BERT or RoBERTa."
    )


def _write_tokenizer(saved: SavedModel, file: Path) -> None:
    """Writes a tokenizer.json that encodes text as training did.

    It adds the same start and end tokens, and gives ASCII stand-ins for the common characters that the
    vocabulary lacks.
    """
    original, exported = saved.tokenizer, tokenizers.Tokenizer.from_str(saved.tokenizer.definition)
    exported.no_padding()
    exported.no_truncation()
    special_tokens = [(original.tokens.start, original.start), (original.tokens.end, original.end)]
    exported.post_processor = processors.TemplateProcessing(
        [*([original.tokens.start] if original.tokens.encoder_adds_start else []), "$A", original.tokens.end],
        special_tokens=special_tokens,
    )
    if original.kind == "Unigram" and not exported.decoder:
        exported.decoder = tokenizers.decoders.Metaspace()
    substitute = StandIns(original).substitute
    replacements = [
        normalizers.Replace(character, stand_in)
        for character in map(chr, itertools.chain(*_COMMON_CHARACTERS))
        if (stand_in := substitute(character)) != character
    ]
    if original.kind == "Unigram":
        # A Unigram model would otherwise read a "</s>" in the article as the end token.
        special_texts = sorted({original.tokens.start, original.tokens.end})
        replacements += [normalizers.Replace(token, original.tokens.unknown) for token in special_texts]
    if replacements:
        exported.normalizer = normalizers.Sequence([*replacements, *filter(None, [exported.normalizer])])
    exported.save(str(file))


def _usage(config: Config, has_start_token: bool) -> list[str]:
    """Returns the model card's lines on how to run the model with transformers."""
    features, reads_keyphrase = config.features, config.model.reads_keyphrase
    prefix = f"{features.source_prefix!r} + " if features.source_prefix else ""
    prompt = [
        f"    prompt = {features.keyphrase_template!r}.replace('{{}}', ' '.join(keyphrase.split()))",
        f"    ids = tokenizer(prompt, truncation=True, max_length={features.keyphrase_length}, "
        f"add_special_tokens={has_start_token and features.keyphrase_length > 2}).input_ids + ids",
    ]
    source_note = (
        ""
        if features.source in ("article", "lead_and_passage")
        else f" It was trained on each article's {features.source.replace('_', ' ')}, so give it only that."
    )
    # transformers 5 overrides `tie_word_embeddings` in a T5's config.json, and then warns that the input and
    # output embeddings differ.
    is_untied_t5 = (
        config.backbone
        and isinstance(config.backbone.resolved_family, T5)
        and not config.backbone.tied_output
    )
    untied = ", tie_word_embeddings=False" if is_untied_t5 else ""
    has_passages = features.source == "lead_and_passage"
    num_special = 2 if has_start_token else 1
    token_budget = f"{features.source_length - num_special} - count({features.source_prefix.strip()!r})"
    count_function = (
        "def count(text):\n    return len(tokenizer(text, add_special_tokens=False).input_ids)\n\n"
    )
    return [
        "```python",
        *(["import bisect", "import re", "from collections.abc import Callable", ""] if has_passages else []),
        "import torch",
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
        "",
        "tokenizer = AutoTokenizer.from_pretrained('THIS_FOLDER')",
        f"model = AutoModelForSeq2SeqLM.from_pretrained('THIS_FOLDER'{untied})",
        "",
        "",
        *([inspect.getsource(lead_and_passage) + "\n", count_function] if has_passages else []),
        f"def headline(article, {'keyphrase, ' if reads_keyphrase or has_passages else ''}**settings):",
        *(
            [f"    article = lead_and_passage(article, keyphrase, {token_budget}, count)"]
            if has_passages
            else []
        ),
        f"    text = {prefix}' '.join(article.split())",
        f"    ids = tokenizer(text, truncation=True, max_length={features.source_length}).input_ids",
        *(prompt if reads_keyphrase else []),
        "    written = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), "
        "**settings)",
        "    return tokenizer.decode(written[0], skip_special_tokens=True).strip()",
        "```",
        "",
        "This code builds exactly the input that kh_jax gives the model"
        + (", provided that the keyphrase is spelled as in the article" if has_passages else "")
        + f".{source_note}",
        "kh_jax's own search also enforces limits, requires keyphrases, checks headlines, and spells names "
        "as the article does. transformers does none of that. The scores below were measured with "
        "kh_jax's search.",
    ]
