"""Invented news, and tiny models that need no download."""

import json
import random
import string

import tokenizers

ACTORS = ["Norway", "Kenya", "Chile", "Japan", "Canada", "Peru", "Ghana", "Spain"]
DEEDS = ["raises", "cuts", "bans", "backs"]
THINGS = ["wheat exports", "steel tariffs", "fuel prices", "rail fares", "copper output", "bank fees"]


def stories(count, seed=0):
    """Up to 192 different stories, whose headline is their first four words."""
    all_ = [(actor, deed, thing) for actor in ACTORS for deed in DEEDS for thing in THINGS]
    random.Random(seed).shuffle(all_)
    return [
        {
            "id": f"s{number}",
            "headline": f"{actor} {deed} {thing}",
            "article": f"Officials said {actor} {deed} {thing} by {number + 2} percent. "
            + "Traders had expected the move. " * (number % 3)
            + f"The change in {thing} starts in March.",
        }
        for number, (actor, deed, thing) in enumerate(all_[:count])
    ]


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def _words():
    text = " ".join(story["article"] for story in stories(192))
    return sorted({word for word in text.replace(".", " ").split() if word.isalpha()})


def write_bert(folder):
    """The config and vocabulary of a one-layer uncased BERT. It has no weights."""
    characters = [*string.ascii_lowercase, *string.digits]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,'-%:\"", *characters]
    vocabulary += [f"##{character}" for character in characters] + sorted({word.lower() for word in _words()})
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    config = {"model_type": "bert", "vocab_size": len(vocabulary) + -len(vocabulary) % 8, "hidden_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
    return str(folder)


def write_t5(folder):
    """The config and tokenizer of a one-layer T5 v1.1. It has no weights."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")]
    pieces += [(piece, -8.0) for piece in "▁.,'-%:\"" + string.ascii_letters + string.digits]
    pieces += [(f"▁{word}", -3.0) for word in _words()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "t5", "vocab_size": len(pieces) + 3, "d_model": 32, "d_kv": 8, "d_ff": 64}
    config |= {
        "num_heads": 2,
        "num_layers": 1,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_byte_level(folder, kind):
    """The config and byte-level tokenizer of a one-layer "bart" or "roberta". It has no weights."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [story["article"] for story in stories(192)]
    tokenizer.train_from_iterator(
        texts, 450, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], show_progress=False
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": kind, "vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 130}
    if kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
        config |= {
            "d_model": 32,
            **{f"{stack}coder_{n}": x for stack in ("en", "de") for n, x in sizes.items()},
        }
    else:
        config |= {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def size_arguments(folder):
    """Command-line arguments that choose one of those models, with short sequences and small batches."""
    bindings = [f"Backbone.name={folder!r}", "Backbone.pretrained=False", "Features.source_length=40"]
    bindings += [
        "Training.batch_size=8",
        "Training.length_buckets=1",
        "Training.dtype='float32'",
        "Schedule.learning_rate=1e-2",
    ]
    bindings += ["Decoding.max_tokens=12"]
    return [part for binding in bindings for part in ("--gin", binding)]


def write_checker(folder):
    """A one-layer RoBERTa for entailment, with random weights under transformers' names."""
    import numpy as np
    import safetensors.numpy

    write_byte_level(folder, "roberta")
    config = json.loads((folder / "config.json").read_text())
    config |= {"type_vocab_size": 1, "id2label": {"0": "contradiction", "1": "entailment", "2": "neutral"}}
    (folder / "config.json").write_text(json.dumps(config))
    layer = "roberta.encoder.layer.0."
    shapes = {f"{layer}attention.{name}": (32, 32) for name in ("self.query", "self.key", "self.value")}
    shapes |= {f"{layer}attention.output.dense": (32, 32), f"{layer}attention.output.LayerNorm": (32,)}
    shapes |= {f"{layer}intermediate.dense": (64, 32), f"{layer}output.dense": (32, 64)}
    shapes |= {f"{layer}output.LayerNorm": (32,), "roberta.embeddings.LayerNorm": (32,)}
    shapes |= {"classifier.dense": (32, 32), "classifier.out_proj": (3, 32)}
    weights = {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    rows = {"word": config["vocab_size"], "position": 130, "token_type": 1}
    shapes |= {f"roberta.embeddings.{name}_embeddings": (count, 32) for name, count in rows.items()}
    weights |= {f"{name}.weight": shape for name, shape in shapes.items()}
    numbers = np.random.default_rng(0)
    safetensors.numpy.save_file(
        {name: numbers.normal(0, 0.3, shape).astype("float32") for name, shape in weights.items()},
        folder / "model.safetensors",
    )
    return str(folder)


def examples(featurizer, records, counts):
    return [example for _, example in featurizer.records_with_examples(records, counts)]


def logits(model, batch):
    """A Transformer's teacher-forced logits [batch, target, vocabulary], before the softmax and copying."""
    from kh_jax.layers.dropout import Dropout

    return model._logits(model._teacher_forced(batch, Dropout())[0], model._output_embeddings())
