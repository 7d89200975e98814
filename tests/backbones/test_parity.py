"""Our backbones against transformers' PyTorch ones, on real pretrained weights where they can be had."""

import jax
import numpy as np
import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.backbones.weights import pretrained_name, read_weights
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve, vocabulary_of
from kh_jax.data.features import pad_rows
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.models.parameters import AbstractModel
from tests import toy

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [
    "summarize: The harbour at Lindvik reopened on Monday, nine days after a storm tore away its outer pier. "
    + "Fishing crews, who lost 40% of the season's catch, say that the repairs won't last the winter. " * 6,
    "summarize: A café in Porto has served its millionth coffee, its owner said on Friday.",
]
# The variants whose decoder still reads the article itself. `filter` does not.
KEEP_THE_ARTICLE = ["base", "key", "add_fuse", "stack_fuse", "parallel_fuse"]
KEEP_THE_ARTICLE += ["add_fuse_key", "stack_fuse_key", "parallel_fuse_key"]


def pretrained(*configs, bindings=()):
    config = resolve(load_config(configs, bindings))
    tokenizer = read_tokenizer(config.backbone.name, config.backbone.resolved_family.tokens)
    abstract_model = AbstractModel(config.model, vocabulary_of(config, tokenizer), Execution())
    weights = dict(read_weights(config.backbone, abstract_model.shapes))
    new = jax.jit(
        lambda key: {n: x for n, x in abstract_model.initial_weights(key).items() if n not in weights}
    )
    return abstract_model, weights | new(jax.random.key(0, impl="rbg")), tokenizer


def encoded(tokenizer):
    rows = [[*tokenizer.opening, *ids, tokenizer.end] for ids in tokenizer.encode(TEXTS)]
    ids = pad_rows(rows, (2, max(map(len, rows))))
    return ids, {"input_ids": torch.tensor(ids).clamp(0).long(), "attention_mask": torch.tensor(ids >= 0)}


@pytest.mark.parametrize("size", ["bert_tiny", "minilm"])
def test_bert_hidden_states(size):
    abstract_model, weights, tokenizer = pretrained("models/slot", f"sizes/{size}")
    name = abstract_model.config.backbone.name
    ids, theirs = encoded(tokenizer)
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0]).input_ids
    with torch.no_grad():
        expected = transformers.BertModel.from_pretrained(name).eval()(**theirs).last_hidden_state.numpy()
    model = abstract_model.bind(jax.device_put(weights))
    actual = jax.jit(lambda ids: model.encoder(model.embeddings, ids, Dropout()))(ids)
    assert np.abs(actual - expected)[ids >= 0].max() < 1e-4


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_roberta_hidden_states_and_logits(name):
    abstract_model, weights, tokenizer = pretrained("models/slot", bindings=[f"Backbone.name={name!r}"])
    ids, theirs = encoded(tokenizer)
    assert (
        ids[0].tolist()
        == transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)(TEXTS[0]).input_ids
    )
    assert tokenizer.decode(ids[1]) == TEXTS[1]
    reference = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    model = abstract_model.bind(jax.device_put(weights))
    actual = np.array(jax.jit(lambda model, ids: model.encoder(model.embeddings, ids, Dropout()))(model, ids))
    with torch.no_grad():
        expected = reference.roberta(**theirs).last_hidden_state
        assert np.abs(actual - expected.numpy())[ids >= 0].max() < 1e-3
        # The decoder here is new, so the logits are those of their own head on our states.
        logits = [reference.lm_head(states[1, :15]) for states in (torch.tensor(actual), expected)]
        assert (logits[0] - logits[1]).abs().max() < 1e-2


def test_bart_logits_and_greedy_search():
    from kh_jax.config.sections import Config
    from kh_jax.decoding.settings import Decoding
    from kh_jax.inference.saved_model import SavedModel
    from kh_jax.inference.searcher import Job, Searcher
    from kh_jax.reading.record import Record

    abstract_model, weights, tokenizer = pretrained(
        "models/stack_fuse_key", "sizes/bart_base", bindings=["Transformer.copy=False"]
    )
    reference = transformers.BartForConditionalGeneration.from_pretrained("facebook/bart-base").eval()
    ids, theirs = encoded(tokenizer)
    with torch.no_grad():
        opening = torch.tensor([[2, 0]] * 2)
        greedy = reference.generate(
            **theirs,
            decoder_input_ids=opening,
            max_new_tokens=30,
            num_beams=1,
            no_repeat_ngram_size=0,
            forced_bos_token_id=None,
            early_stopping=False,
        )
        expected = reference(**theirs, decoder_input_ids=greedy[:, :11]).logits.numpy()[:, 1:]
    batch = {
        "inputs": ids,
        "targets": greedy[:, 2:12].numpy(),
        "keyphrases": pad_rows(tokenizer.encode(["pier", "coffee"]), (2, 4)),
    }
    assert (
        np.abs(
            jax.jit(lambda weights: toy.logits(abstract_model.bind(weights), batch))(weights) - expected
        ).max()
        < 1e-3
    )

    searcher = Searcher(SavedModel(Config(abstract_model.config), tokenizer, None, weights, {}, None))
    job = Job(TEXTS[1], searcher.runner.featurizer.sources([Record("", TEXTS[1])])[0], ["coffee"])
    actual = searcher.run([job], Decoding(no_repeat_ngram=0, allow_new_numbers=True), 1, 1)[0][0][0]
    assert actual.text == tokenizer.decode(greedy[1].tolist())


@pytest.mark.parametrize("own_head", [True, False])
def test_a_small_random_mt5s_logits(tmp_path, tiny_t5, own_head):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3}
    model = transformers.MT5ForConditionalGeneration(transformers.MT5Config(**sizes))
    if own_head:  # As in Google's files.
        model.lm_head.weight = torch.nn.Parameter(torch.randn(200, 32))
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((type(tmp_path)(tiny_t5) / "tokenizer.json").read_bytes())
    abstract_model, weights, tokenizer = pretrained(
        "models/base", bindings=[f"Backbone.name={str(tmp_path)!r}"]
    )
    ids, theirs = encoded(tokenizer)
    with torch.no_grad():
        expected = model.eval()(**theirs, labels=theirs["input_ids"][:, :9].contiguous()).logits.numpy()
    actual = jax.jit(
        lambda weights: toy.logits(abstract_model.bind(weights), {"inputs": ids, "targets": ids[:, :9]})
    )(weights)
    assert np.abs(actual - expected).max() < 1e-3


@pytest.fixture(scope="module", params=["t5_small", "flan_t5_small"])
def t5(request):
    name = load_config(["models/base", f"sizes/{request.param}"]).backbone.name
    reference = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    ids, theirs = encoded(read_tokenizer(name))
    with torch.no_grad():
        greedy = reference.generate(**theirs, max_new_tokens=12, min_length=0, do_sample=False, num_beams=1)
        logits = reference(**theirs, decoder_input_ids=greedy[:, :-1]).logits.numpy()
    return request.param, ids, greedy[:, 1:].numpy().astype(np.int32), logits


@pytest.mark.parametrize("variant", KEEP_THE_ARTICLE)
def test_t5_starts_as_the_pretrained_model(t5, variant):
    """With teacher forcing on transformers' greedy output, the same best token at every position means that
    greedy decoding writes the same output."""
    size, ids, greedy, expected = t5
    abstract_model, weights, tokenizer = pretrained(
        f"models/{variant}", f"sizes/{size}", bindings=["Transformer.copy=False"]
    )
    phrases = pad_rows(tokenizer.encode(["outer pier", "coffee"]), (2, 4))
    batch = {"inputs": ids, "targets": greedy, "keyphrases": phrases}
    logits = jax.jit(lambda weights: toy.logits(abstract_model.bind(weights), batch))(weights)
    assert np.abs(logits - expected).max() < 1e-3
    assert (logits.argmax(-1) == greedy)[greedy > 0].all()


def test_greedy_search_writes_what_transformers_writes(t5):
    from kh_jax.config.sections import Config
    from kh_jax.decoding.settings import Decoding
    from kh_jax.inference.saved_model import SavedModel
    from kh_jax.inference.searcher import Job, Searcher
    from kh_jax.reading.record import Record

    size, _, _, _ = t5
    abstract_model, weights, tokenizer = pretrained(
        "models/add_fuse_key", f"sizes/{size}", bindings=["Transformer.copy=False"]
    )
    reference = transformers.T5ForConditionalGeneration.from_pretrained(
        abstract_model.config.backbone.name
    ).eval()
    expected = reference.generate(**encoded(tokenizer)[1], max_new_tokens=60, do_sample=False)[1, 1:].tolist()
    expected = expected[: expected.index(tokenizer.end) + 1]

    searcher = Searcher(SavedModel(Config(abstract_model.config), tokenizer, None, weights, {}, None))
    job = Job(TEXTS[1], searcher.runner.featurizer.sources([Record("", TEXTS[1])])[0], ["coffee"])
    decoding = Decoding(max_tokens=61, no_repeat_ngram=0, allow_new_numbers=True)
    assert list(searcher.run([job], decoding, beams=1, needed=1)[0][0][0].tokens) == expected


def test_the_copy_gate_starts_nearly_shut_and_only_it_is_new():
    abstract_model, weights, _ = pretrained("models/base", "sizes/flan_t5_small")
    assert [name for name in weights if not pretrained_name(abstract_model.config.backbone, name)] == [
        "gate_bias",
        "gate_weights",
    ]
    assert 0.97 < jax.nn.sigmoid(weights["gate_bias"]) < 0.99 and not weights["gate_weights"].any()


def test_a_folder_in_pytorchs_old_format_loads(tmp_path, tiny_bert):
    config = transformers.BertConfig.from_pretrained(tiny_bert)
    model = transformers.BertForMaskedLM(config)
    old = {
        n.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): x
        for n, x in model.state_dict().items()
    }
    torch.save(old, tmp_path / "pytorch_model.bin")
    for file in ("config.json", "vocab.txt"):
        (tmp_path / file).write_bytes((type(tmp_path)(tiny_bert) / file).read_bytes())
    _, weights, _ = pretrained(
        "models/slot", bindings=[f"Backbone.name={str(tmp_path)!r}", "Features.source_length=64"]
    )
    expected = model.bert.encoder.layer[0].intermediate.dense.weight.detach().numpy().T
    np.testing.assert_array_equal(weights["encoder/blocks/0/feed_forward/expand/kernel"], expected)
