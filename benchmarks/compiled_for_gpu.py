"""What the compiler makes of a model for H100s. It needs the cuda extra, and no GPU.

    JAX_PLATFORMS=cpu python benchmarks/compiled_for_gpu.py train|decode|shapes [Section.setting=JSON ...]

Nothing runs, so this shows neither speed nor correct numbers. Traffic adds up each kernel's operands and
results in full, even where the kernel only gathers from one, or updates one in place. So it
overstates the traffic of a recurrent model, whose steps read slices of arrays that hold all of time.
"""

import argparse
import dataclasses
import functools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from paper_sizes import BEAM, HEADLINES, TOKENS, invented_tokenizer, sized

from kh_jax.config.bindings import override
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.decoding import beam_search, constraints
from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import make_table
from kh_jax.devices import compiling
from kh_jax.devices.collectives import collectives
from kh_jax.devices.compile_only import compile_only_devices
from kh_jax.devices.hardware import GIB, hardware
from kh_jax.inference.memory_estimate import search_bytes
from kh_jax.inference.searcher import search_articles
from kh_jax.inference.shapes import Shape
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.training.engine import Engine
from kh_jax.training.tracing import batch_shapes

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_LINE = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z-]+)\((.*?)\)(,.*|)$", re.MULTILINE)


class Instruction(NamedTuple):
    name: str
    types: str
    operation: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[tuple[int, int]]:
        """The elements and bits of each result. A list of bytes is a library's scratch space."""
        found = [(sides.split(","), int(bits or 8)) for bits, sides in _ARRAY.findall(self.types)]
        return [
            (math.prod(int(n or 1) for n in sides), bits) for sides, bits in found if bits > 8 or sides[1:]
        ]


def computations(hlo: str) -> dict[str, list[Instruction]]:
    found = {}
    for entry, name, body in re.findall(
        r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL
    ):
        found["entry" if entry else name] = [
            Instruction(own, types, operation, re.findall(r"%([\w.-]+)", operands), attributes)
            for own, types, operation, operands, attributes in _LINE.findall(body)
        ]
    return found


def traffic(program: dict[str, list[Instruction]], name: str) -> dict[str, float]:
    """A computation's kernels, and the gigabytes that they read and write: in cuBLAS's products, in cuDNN's
    attention, and in others. A loop's body counts once for each trip."""
    size = {each.name: sum(count * bits / 8e9 for count, bits in each.arrays) for each in program[name]}
    moved = {"products_gb": 0.0, "attention_gb": 0.0, "other_gb": 0.0, "kernels": 0}
    for each in program[name]:
        if each.operation == "while":
            trips = re.search(r'"known_trip_count":{"n":"(\d+)"', each.attributes)
            for kind, amount in traffic(program, re.findall(r"body=%([\w.-]+)", each.attributes)[0]).items():
                moved[kind] += amount * (int(trips[1]) if trips else 1)
        elif each.operation in ("fusion", "custom-call", "copy"):
            library = re.search(r'custom_call_target="__(cublas|cudnn)', each.attributes)
            kind = {"cublas": "products", "cudnn": "attention"}[library[1]] if library else "other"
            moved[f"{kind}_gb"] += size[each.name] + sum(size[operand] for operand in each.operands)
            moved["kernels"] += 1
    return {kind: round(amount, 2) for kind, amount in moved.items()}


def within(program: dict[str, list[Instruction]], name: str) -> Iterator[Instruction]:
    """A computation's instructions, and those of all that it calls."""
    for each in program[name]:
        yield each
        for called in re.findall(r"(?:calls|body)=%([\w.-]+)", each.attributes):
            yield from within(program, called)


def train(engine: Engine) -> dict[str, Any]:
    batch = engine.layout.abstract(batch_shapes(engine.train_step))
    step, large = engine.compile(batch), 100_000
    places = jax.tree.leaves_with_path(step.input_shardings[0][0])
    shapes = jax.tree.leaves(engine.abstract_state._replace(frozen={}))
    return traffic(computations(step.as_text()), "entry") | {
        "temporaries_gib": round(step.memory_analysis().temp_size_in_bytes / GIB, 2),
        "compile_seconds": round(engine.compile_seconds),
        "fused_attention_calls": step.as_text().count('custom_call_target="__cudnn$fmha'),
        # How many large arrays of the state lie in each number of pieces.
        "pieces": Counter(
            shape.size // math.prod(place.shard_shape(shape.shape))
            for (_, place), shape in zip(places, shapes, strict=True)
            if shape.size > large
        ),
        **({"forward_sums": forward_sums(engine, batch)} if engine.mesh.size > 1 else {}),
    }


def forward_sums(engine: Engine, batch: Any) -> Counter[str]:
    """The forward pass's collectives on activations [row, position, width], by kind and length."""

    def loss(weights: Any, batch: Any, seed: jax.Array) -> jax.Array:
        return (
            engine.abstract_model.bind(weights)
            .loss(jax.tree.map(lambda x: x[0], batch), Dropout(seed))
            .objective
        )

    forward = jax.jit(loss, in_shardings=(engine.shardings.weights, engine.layout.sharding, None))
    lowered = forward.lower(engine.abstract_state.weights, batch, np.uint32(0))
    # XLA would send neighbouring collectives as one, which hides their number.
    apart: dict[str, Any] = {
        f"xla_gpu_{kind}_combine_threshold_bytes": 0 for kind in ("all_reduce", "all_gather")
    }
    text = (
        lowered.compile({**(compiling.xla_options(list(engine.mesh.devices.flat)) or {}), **apart}).as_text()
        or ""
    )
    rows = batch["inputs"].shape[1] * engine.mesh.shape["tensor"] // engine.mesh.size
    lengths = {(rows, ids.shape[2], engine.config.width): name for name, ids in batch.items()}
    return Counter(
        f"{each.kind} {lengths[shape]}"
        for each in collectives(text, engine.mesh.size)
        for shape in each.shapes
        if shape in lengths
    )


def decode(engine: Engine, articles: int, tokens: int) -> dict[str, Any]:
    execution = dataclasses.replace(engine.abstract_model.execution, transposed_kernels=True)
    abstract_model = AbstractModel(engine.config.model, engine.abstract_model.vocabulary, execution)
    features, rows = engine.config.features, (articles, HEADLINES)
    table = make_table(invented_tokenizer(engine.config), abstract_model.vocabulary.size)
    phrases = constraints.pack_phrases([], rows, tokens, table)
    banned = np.tile(table.banned, (articles, 1))
    request = beam_search.Request(
        phrases, np.ones(rows, bool), banned, np.zeros(rows, np.uint32), np.zeros_like(banned)
    )
    inputs = np.zeros((articles, features.source_length), np.int32)
    keyphrases = np.zeros((*rows, features.keyphrase_length), np.int32)
    weights = jax.eval_shape(
        lambda stored: abstract_model.transposed(abstract_model.for_inference(stored)), abstract_model.shapes
    )
    search = functools.partial(
        search_articles,
        vocabulary=abstract_model.vocabulary,
        shape=Shape(HEADLINES, BEAM, tokens),
    )
    everywhere = jax.sharding.NamedSharding(engine.mesh, jax.sharding.PartitionSpec())
    lowered = jax.jit(
        lambda weights, *rest: search(lambda: abstract_model.bind(abstract_model.transposed(weights)), *rest),
        in_shardings=everywhere,
    ).lower(
        weights,
        inputs,
        keyphrases,
        request,
        table,
        constraints.Rules.of(Decoding(max_tokens=tokens), BEAM, BEAM),
    )
    compiled = lowered.compile(compiling.xla_options(list(engine.mesh.devices.flat)))
    program = computations(compiled.as_text() or "")
    bodies = re.findall(r"body=%([\w.-]+)", " ".join(each.attributes for each in program["entry"]))
    loop = max(bodies, key=lambda body: traffic(program, body)["other_gb"])  # The one at the full batch size.
    per_step = traffic(program, loop)
    return per_step | {
        "step_gb": round(sum(amount for kind, amount in per_step.items() if kind != "kernels"), 2),
        "converted_shapes": sorted(
            {each.types.split("{")[0] for each in within(program, loop) if each.operation == "convert"}
        ),
        "temporaries_gib": round(compiled.memory_analysis().temp_size_in_bytes / GIB, 2),  # type: ignore[union-attr]
        "planned_gib": round(
            articles * search_bytes(abstract_model, features, HEADLINES, BEAM, tokens) / GIB, 2
        ),
    }


def shapes(engine: Engine) -> dict[str, Any]:
    """The time to compile a run's default number of shapes."""
    full, count = batch_shapes(engine.train_step), engine.config.training.length_buckets
    rows, length = full["inputs"]
    engine.compile_ahead(full | {"inputs": (rows, length * n // count)} for n in range(1, count + 1))
    return {"shapes": count, "compile_seconds": round(engine.compile_seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", choices=["train", "decode", "shapes"])
    parser.add_argument("bindings", nargs="*", metavar="SETTING=JSON")
    parser.add_argument("--size", default="bert_base", choices=["bert_base", "flan_t5_base", "summ_hieratt"])
    parser.add_argument("--recipe", help="a config such as runs/accelerator_headlines, in place of --size")
    parser.add_argument("--hardware", default="h100-1")
    parser.add_argument("--articles", type=int, default=32, help="in a batch to decode")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="that a headline may have")
    args = parser.parse_intermixed_args()
    pairs = (binding.split("=", 1) for binding in args.bindings)
    changes = {name: json.loads(value) for name, value in pairs}
    config = (
        override(resolve(load_config([args.recipe])), changes) if args.recipe else sized(args.size, changes)
    )
    size = config.words.size if config.words else config.backbone.vocabulary_size  # type: ignore[union-attr]
    with compile_only_devices(hardware(args.hardware)) as devices:
        engine = Engine(config, Vocabulary(size, 1, 2, 0), devices)
        if args.program == "decode":
            json.dump(decode(engine, args.articles, args.tokens), sys.stdout)
        else:
            json.dump((train if args.program == "train" else shapes)(engine), sys.stdout)
    print()


if __name__ == "__main__":
    main()
