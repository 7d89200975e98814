"""Writes a model as a folder that transformers opens, with no need of kh_jax."""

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
from kh_jax.models.transformer.backbone import Portable
from kh_jax.models.transformer.generator import Transformer
from kh_jax.storage.file_names import TOKENIZER
from kh_jax.text.passages import lead_and_passage
from kh_jax.text.stand_ins import StandIns

_RECIPE = "runs/headlines"
# Latin letters, punctuation and signs.
_WITH_STAND_INS = (range(0x21, 0x7F), range(0xA1, 0x180), range(0x2010, 0x2045), range(0x2212, 0x2213))


def write_for_transformers(saved: SavedModel, out: storage.PathLike) -> None:
    saved = without_local_paths(saved)
    portable, tokenizer, config = _portable(saved), saved.tokenizer, saved.config
    assert config.backbone
    lead, decoding = config.backbone.resolved_family.decoder_lead, config.decoding
    padding = next(
        (token for token in ("<pad>", "[PAD]") if token in tokenizer.ids_by_token()), tokenizer.tokens.end
    )
    ids = {
        "decoder_start_token_id": tokenizer.end if lead else tokenizer.start,
        "bos_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
        "pad_token_id": tokenizer.ids_by_token()[padding],
    }
    banned = np.flatnonzero(make_table(tokenizer, config.backbone.vocabulary_size).banned).tolist()
    generation = {
        **ids,
        **({"forced_bos_token_id": tokenizer.start} if lead else {}),
        "forced_eos_token_id": tokenizer.end,
        "suppress_tokens": [id_ for id_ in banned if not lead or id_ != tokenizer.start],
        "max_new_tokens": lead + decoding.max_tokens,
        "min_new_tokens": lead + decoding.min_words,
        "num_beams": decoding.beam,
        "no_repeat_ngram_size": decoding.no_repeat_ngram,
    }
    # The general class takes tokenizer.json as it is, where a family's own would build it anew.
    wrapper = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "bos_token": tokenizer.tokens.start,
        "eos_token": tokenizer.tokens.end,
        "unk_token": tokenizer.tokens.unknown,
        "pad_token": padding,
    }
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in portable.tensors.items()}
    with storage.new_folder(out, "config.json") as folder:
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        _write_tokenizer(saved, folder / TOKENIZER)
        storage.write_json(folder / "tokenizer_config.json", wrapper)
        storage.write_json(folder / "generation_config.json", generation)
        storage.write_json(folder / "config.json", portable.config | ids | {"is_encoder_decoder": True})
        (folder / "README.md").write_text(model_card(saved, _usage(config, bool(tokenizer.opening))), "utf-8")


def _portable(saved: SavedModel) -> Portable:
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
    elif portable := model.backbone.resolved_family.portable(model.backbone, saved.weights):
        return portable
    else:
        lacking = f"no blocks like this {model.backbone.family!r} backbone's"
    raise UserError(
        f"transformers cannot express this model: it has {lacking}. Train {_RECIPE}, or else models/prompt "
        f"or "
        "models/base with --gin Transformer.copy=False on a T5, BART, BERT or RoBERTa."
    )


def _write_tokenizer(saved: SavedModel, file: Path) -> None:
    """It frames a text as our features do, and has stand-ins for the common characters that it lacks."""
    own, written = saved.tokenizer, tokenizers.Tokenizer.from_str(saved.tokenizer.definition)
    written.no_padding()
    written.no_truncation()
    frame = [(own.tokens.start, own.start), (own.tokens.end, own.end)]
    written.post_processor = processors.TemplateProcessing(
        [own.tokens.start] * own.tokens.opens + ["$A", own.tokens.end], special_tokens=frame
    )
    if own.kind == "Unigram" and not written.decoder:
        written.decoder = tokenizers.decoders.Metaspace()
    writable = StandIns(own).writable
    replacing = [
        normalizers.Replace(character, stand_in)
        for character in map(chr, itertools.chain(*_WITH_STAND_INS))
        if (stand_in := writable(character)) != character
    ]
    if own.kind == "Unigram":  # Its model would otherwise read a "</s>" in the article as the end token.
        frame_tokens = sorted({own.tokens.start, own.tokens.end})
        replacing += [normalizers.Replace(token, own.tokens.unknown) for token in frame_tokens]
    if replacing:
        written.normalizer = normalizers.Sequence([*replacing, *filter(None, [written.normalizer])])
    written.save(str(file))


def _usage(config: Config, framed: bool) -> list[str]:
    features, prompts = config.features, config.model.reads_keyphrase
    prefix = f"{features.source_prefix!r} + " if features.source_prefix else ""
    prompt = [
        f"    prompt = {features.keyphrase_template!r}.replace('{{}}', ' '.join(keyphrase.split()))",
        f"    ids = tokenizer(prompt, truncation=True, max_length={features.keyphrase_length}, "
        f"add_special_tokens={framed and features.keyphrase_length > 2}).input_ids + ids",
    ]
    reads = f" It was trained on the {features.source.replace('_', ' ')} of each, so give it the same."
    # transformers 5 overrides this in a T5's config.json, and then warns that the tables differ.
    is_untied_t5 = (
        config.backbone
        and isinstance(config.backbone.resolved_family, T5)
        and not config.backbone.tied_output
    )
    untied = ", tie_word_embeddings=False" if is_untied_t5 else ""
    has_passages = features.source == "lead_and_passage"
    room = f"{features.source_length - framed - 1} - count({features.source_prefix.strip()!r})"
    counting = "def count(text):\n    return len(tokenizer(text, add_special_tokens=False).input_ids)\n\n"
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
        *([inspect.getsource(lead_and_passage) + "\n", counting] if has_passages else []),
        f"def headline(article, {'keyphrase, ' * (prompts or has_passages)}**settings):",
        *([f"    article = lead_and_passage(article, keyphrase, {room}, count)"] if has_passages else []),
        f"    text = {prefix}' '.join(article.split())",
        f"    ids = tokenizer(text, truncation=True, max_length={features.source_length}).input_ids",
        *(prompt if prompts else []),
        "    written = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), "
        "**settings)",
        "    return tokenizer.decode(written[0], skip_special_tokens=True).strip()",
        "```",
        "",
        "That is the exact input for an article"
        + ", and a keyphrase that is spelled as in it" * has_passages
        + "."
        + reads * (features.source not in ("article", "lead_and_passage")),
        "kh_jax's own search also keeps limits, requires keyphrases, checks headlines, and spells names as "
        "the "
        "article does. transformers does none of that, and the scores below are with it.",
    ]
