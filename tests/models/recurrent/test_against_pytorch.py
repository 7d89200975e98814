"""Compares SEASS and doc-hierenc with their papers' equations in PyTorch, on single unpadded articles."""

import jax
import numpy as np
import pytest

from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.models.recurrent.coarse_to_fine import CoarseToFine
from kh_jax.models.recurrent.seass import Seass

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
VOCABULARY = Vocabulary(30, 1, 2, 0)
TARGETS = [[7, 8, 9, 2], [11, 2, -1, -1]]


def both(config, inputs):
    """Our log-probabilities of the targets, and the weights for PyTorch. No bias is left at zero."""
    abstract_model, random = AbstractModel(config, VOCABULARY, Execution()), np.random.default_rng(0)
    weights = {
        name: random.normal(0, 0.4, x.shape).astype("float32") for name, x in abstract_model.shapes.items()
    }
    batch = {"inputs": np.array(inputs), "targets": np.array(TARGETS)}
    ours = jax.jit(lambda w: abstract_model.bind(w).score(batch, Dropout()).target_log_probs)(weights)
    return np.asarray(ours), {name: torch.tensor(x) for name, x in weights.items()}


def without_padding(ids):
    return [id_ for id_ in ids if id_ >= 0]


def linear(w, name, x):
    return x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)


def cell_of(kind, w, name, more_inputs=None):
    kernel = (
        w[f"{name}/input/kernel"]
        if more_inputs is None
        else torch.cat([w[f"{name}/input/kernel"], more_inputs])
    )
    recurrent, bias = w[f"{name}/recurrent/kernel"], w[f"{name}/input/bias"]
    cell = kind(len(kernel), len(recurrent))
    cell.load_state_dict(
        {"weight_ih": kernel.T, "weight_hh": recurrent.T, "bias_ih": bias, "bias_hh": 0 * bias}
    )
    return cell.requires_grad_(False)


def gru_states(cell, vectors):
    state = None
    return torch.stack([state := cell(vector, state) for vector in vectors])


def test_seass():
    inputs = [[3, 4, 5, 6, 2], [9, 10, 2, -1, -1]]
    ours, w = both(Seass(embedding_width=6, width=8), inputs)
    forward, backward = (cell_of(torch.nn.GRUCell, w, f"encoder/{side}") for side in ("forward", "backward"))
    decoder = cell_of(torch.nn.GRUCell, w, "decoder", w["from_context/kernel"])
    for row, (source, target) in enumerate(
        zip(map(without_padding, inputs), map(without_padding, TARGETS), strict=True)
    ):
        x = w["source_words/embedding"][source]
        ahead, back = gru_states(forward, x), gru_states(backward, x.flip(0)).flip(0)
        states, sentence = torch.cat([ahead, back], 1), torch.cat([ahead[-1], back[0]])
        selected = states * torch.sigmoid(
            linear(w, "gate_word", states) + linear(w, "gate_sentence", sentence)
        )
        state, context = torch.tanh(linear(w, "bridge", back[0])), torch.zeros(8)
        for place, (previous, expected) in enumerate(zip([VOCABULARY.start, *target], target, strict=False)):
            word = w["target_words/embedding"][previous]
            state = decoder(torch.cat([word, context]), state)
            summed = linear(w, "attention/query", state) + linear(w, "attention/key", selected)
            context = torch.softmax(torch.tanh(summed) @ w["attention/score"], 0) @ selected
            maxout = linear(w, "readout", torch.cat([word, state, context])).reshape(2, -1).amax(0)
            theirs = torch.log_softmax(linear(w, "output", maxout), 0)[expected]
            assert ours[row, place] == pytest.approx(float(theirs), abs=1e-5)


def lstm_outputs(w, names, vectors, peepholes):
    """Graves's cell has no PyTorch module, so it is written out. Without peepholes this is PyTorch's own."""
    for name in names:
        cell, outputs = cell_of(torch.nn.LSTMCell, w, name), []
        output = memory = torch.zeros(cell.hidden_size)
        for x in vectors:
            if peepholes:
                i, f, g, o = (cell.weight_ih @ x + cell.weight_hh @ output + cell.bias_ih).chunk(4)
                to_input, to_forget, to_output = w[f"{name}/peepholes"]
                memory = (f + to_forget * memory).sigmoid() * memory + (
                    i + to_input * memory
                ).sigmoid() * g.tanh()
                output = (o + to_output * memory).sigmoid() * memory.tanh()
            else:
                output, memory = cell(x, (output, memory))
            outputs.append(output)
        vectors = outputs
    return torch.stack(vectors)


@pytest.mark.parametrize(("peepholes", "layers", "tied"), [(True, 3, False), (False, 1, True)])
def test_doc_hierenc(peepholes, layers, tied):
    inputs = [[[3, 4, 5, 2], [6, 2, -1, -1], [12, 13, 2, -1]], [[9, 10, 2, -1], [-1] * 4, [-1] * 4]]
    sizes = {"embedding_width": 6, "width": 8, "encoder_layers": layers, "decoder_layers": layers}
    ours, w = both(CoarseToFine("none", peepholes=peepholes, tie_embeddings=tied, **sizes), inputs)
    words = w["words/embedding"]
    encoder, decoder = ([f"{stack}/{n}" for n in range(layers)] for stack in ("encoder", "decoder"))
    for row, (article, target) in enumerate(zip(inputs, map(without_padding, TARGETS), strict=True)):
        sentences = [
            lstm_outputs(w, encoder, words[ids], peepholes)[-1]
            for ids in filter(None, map(without_padding, article))
        ]
        first = linear(w, "first_input", lstm_outputs(w, ["control"], sentences, peepholes)[-1])
        logits = linear(w, "output", lstm_outputs(w, decoder, [first, *words[target[:-1]]], peepholes))
        logits = logits @ words.T + w["word_bias"] if tied else logits
        theirs = torch.log_softmax(logits, 1)[range(len(target)), target]
        np.testing.assert_allclose(ours[row, : len(target)], theirs, atol=1e-5)
