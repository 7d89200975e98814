"""PyTorch's side of speed.py: transformers' models, and the hierarchical LSTM written with `nn.LSTM`.

A peer gets a fused optimiser, PyTorch's own choice of attention kernel, and batches cut to their longest row.
It has no copy head, and reads a keyphrase only where that stands in its prompt.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from paper_sizes import BEAM, HEADLINES, TOKENS
from speed_cases import Case
from torch import nn

from kh_jax.data.features import pad_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# transformers keeps a copy of the cross-attention cache for every beam, so a large batch has to be generated
# in parts. With BERT-base in float32, the caches of this many prompts take 24 GB.
_FLOAT32_PROMPTS = 160


def settings(case: Case, bfloat16: bool, compiled: bool) -> dict[str, Callable[[dict[str, Any]], None]]:
    """Each way to run the peer. bfloat16 is tried where the processor has it: emulated, it is far slower."""
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    dtypes = ["float32", "bfloat16"][: 1 + bfloat16]
    model = (_transformer(case) if case.config.backbone else HierarchicalLSTM(case)).to(DEVICE)
    if not case.trains:
        models = {name: copy.deepcopy(model).to(getattr(torch, name)).eval() for name in dtypes}
        return {name: functools.partial(_generate, each, case) for name, each in models.items()}
    losses: dict[str, Callable[..., torch.Tensor]] = {"": functools.partial(_transformer_loss, model, case)}
    if not case.config.backbone:
        losses = {", padded": model, ", packed": functools.partial(model, packed=True)}
    elif compiled:
        losses[", compiled"] = _compiled(model, case)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step(loss: Callable[..., torch.Tensor], dtype: str, batch: dict[str, Any]) -> None:
        inputs = batch["inputs"]
        if getattr(case.config.model, "prompt", False):
            inputs = _prompted(batch["keyphrases"], inputs)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            value = loss(_trimmed(inputs), _trimmed(batch["targets"]))
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return {
        dtype + way: functools.partial(step, loss, dtype) for dtype in dtypes for way, loss in losses.items()
    }


def _trimmed(ids: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(ids[..., : (ids >= 0).sum(-1).max()].astype(np.int64)).to(DEVICE)


def _prompted(keyphrases: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    joined = np.concatenate([keyphrases, inputs], 1)
    return pad_rows([row[row >= 0] for row in joined], joined.shape)


def _transformer(case: Case) -> Any:
    size = case.config.backbone
    assert size
    if size.resolved_family.name == "t5":
        t5 = transformers.T5Config(
            vocab_size=size.vocabulary_size,
            d_model=size.width,
            d_kv=size.head_width,
            d_ff=size.mlp_width,
            num_layers=size.encoder_layers,
            num_heads=size.heads,
            dropout_rate=size.dropout or 0.0,
            feed_forward_proj=str(size.activation).removesuffix("_new"),
        )
        model: Any = transformers.T5ForConditionalGeneration(t5)
        if not size.tied_output:
            model.lm_head.weight = nn.Parameter(0.04 * torch.randn_like(model.lm_head.weight))
        return model
    bert = transformers.BertConfig(
        vocab_size=size.vocabulary_size,
        hidden_size=size.width,
        num_hidden_layers=size.encoder_layers,
        num_attention_heads=size.heads,
        intermediate_size=size.mlp_width,
        hidden_dropout_prob=size.dropout or 0.0,
        attention_probs_dropout_prob=size.attention_dropout or 0.0,
    )
    model = transformers.EncoderDecoderModel(
        transformers.EncoderDecoderConfig.from_encoder_decoder_configs(bert, copy.deepcopy(bert))
    )
    # One table of words, as ours has.
    model.encoder.embeddings.word_embeddings = model.decoder.get_input_embeddings()
    return model


def _previous(targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.pad(targets[:, :-1], (1, 0)).clamp(0)


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    return nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=-1, label_smoothing=smoothing
    )


def _transformer_loss(
    model: Any, case: Case, inputs: torch.Tensor, targets: torch.Tensor, loss: Any = _cross_entropy
) -> torch.Tensor:
    logits = model(inputs.clamp(0), inputs >= 0, decoder_input_ids=_previous(targets), use_cache=False).logits
    return loss(logits, targets, case.config.training.label_smoothing)


def _compiled(model: Any, case: Case) -> Callable[..., torch.Tensor]:
    """The same weights, with the loss and each block compiled. Blocks share their code, which keeps compiling
    to minutes. Rows are not cut, so that it sees one shape."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}).train()
    for module in twin.modules():
        if type(module).__name__ in ("BertLayer", "T5Block"):
            module.compile(dynamic=False)
    loss = torch.compile(_cross_entropy, dynamic=False)
    first = case.batches[0]
    prompt = first["keyphrases"].shape[1] * getattr(case.config.model, "prompt", False)

    def padded(ids: torch.Tensor, length: int) -> torch.Tensor:
        return nn.functional.pad(ids, (0, length - ids.shape[1]), value=-1)

    return lambda inputs, targets: _transformer_loss(
        twin,
        case,
        padded(inputs, prompt + first["inputs"].shape[1]),
        padded(targets, first["targets"].shape[1]),
        loss,
    )


@torch.inference_mode()
def _generate(model: Any, case: Case, batch: dict[str, Any]) -> None:
    """Each keyphrase stands before its own copy of the article."""
    keyphrases = batch["keyphrases"].reshape(-1, batch["keyphrases"].shape[-1])
    inputs = _trimmed(_prompted(keyphrases, batch["inputs"].repeat(HEADLINES, 0))[:, :512])
    for prompts in inputs.split(_FLOAT32_PROMPTS * 4 // model.dtype.itemsize):
        model.generate(
            input_ids=prompts.clamp(0),
            attention_mask=(prompts >= 0).long(),
            num_beams=BEAM,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
            no_repeat_ngram_size=3,
            decoder_start_token_id=case.tokenizer.start,
            eos_token_id=case.tokenizer.end,
            pad_token_id=0,
        ).cpu()


class HierarchicalLSTM(nn.Module):
    """summ_hieratt without peepholes, which `nn.LSTM` lacks. Calling it gives the loss."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        size: Any = case.config.model
        self.key, words = size.key_width, case.vocabulary.size
        self.words = nn.Embedding(words, size.embedding_width)
        self.encoder = nn.LSTM(size.embedding_width, size.width, size.encoder_layers, batch_first=True)
        self.control = nn.LSTM(size.width, size.width, batch_first=True)
        self.first_input = nn.Linear(size.width, size.embedding_width)
        self.decoder = nn.LSTM(size.embedding_width, size.width, size.decoder_layers, batch_first=True)
        self.output = nn.Linear(2 * (size.width - self.key), words)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor, packed: bool = False) -> torch.Tensor:
        batch, segments, length = inputs.shape
        lengths = (inputs >= 0).sum(-1).flatten().clamp(1)
        x: Any = self.words(inputs.clamp(0)).flatten(0, 1)
        if packed:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        states = self.encoder(x)[0]
        if packed:
            states = nn.utils.rnn.pad_packed_sequence(states, batch_first=True, total_length=length)[0]
        controls = self.control(states[torch.arange(len(states)), lengths - 1].view(batch, segments, -1))[0]
        first = self.first_input(controls[:, -1:])
        decoded = self.decoder(torch.cat([first, self.words(targets[:, :-1].clamp(0))], 1))[0]

        states, queries = states.reshape(batch, segments * length, -1), decoded[..., -self.key :]
        alpha = (queries @ controls[..., -self.key :].mT).softmax(-1)
        scores = (queries @ states[..., -self.key :].mT).unflatten(-1, (segments, length))
        beta = scores.masked_fill(inputs[:, None] < 0, -1e4).softmax(-1)
        context = (alpha[..., None] * beta).flatten(2) @ states[..., : -self.key]
        return _cross_entropy(self.output(torch.cat([context, decoded[..., : -self.key]], -1)), targets, 0.0)
