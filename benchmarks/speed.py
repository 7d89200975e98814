"""Training and generation speed beside PyTorch, on the same real batches and with the same dropout.

    python benchmarks/speed.py prepare CORPUS CASES
    python benchmarks/speed.py run CASES [NAME...] [--compile]
    python benchmarks/speed.py warm CASES [NAME...]

`prepare` stores each case's settings and batches in the folder CASES. `run` reads nothing else, so it works
on a machine with no network, TensorFlow or gin. Weights are random. The peer runs in each of its settings,
and the fastest counts. All take turns, so that they share the machine's ups and downs. `warm` only
fills the compile cache.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import speed_peers
import torch
from paper_sizes import BEAM, TOKENS
from speed_cases import NAMES, Case, read_case, write_cases

from kh_jax.config.bindings import override
from kh_jax.config.sections import Config
from kh_jax.data.features import Source
from kh_jax.decoding.settings import Decoding
from kh_jax.devices import precision, process
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel
from kh_jax.training.engine import make_engine
from kh_jax.training.step import StepScalars
from kh_jax.training.throughput import peak_flops

Work = Callable[[dict[str, Any]], None]
# A setting of the peer that is this many times slower than another is timed only once.
_HOPELESS = 1.4
_WRITERS: dict[str, dict[str, Any]] = {
    "add_fuse_key": {},
    "key": {"Fusion.stages": [["keyphrase"], ["article"]]},
    "prompt": {"Fusion.stages": [["article"]], "Transformer.prompt": True},
}


def random_weights(config: Config, case: Case) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        name: 0.06 * (random.random(weight.shape, np.float32) - 0.5) + name.endswith("/scale")
        for name, weight in AbstractModel(config.model, case.vocabulary, Execution()).shapes.items()
    }


def our_trainer(case: Case) -> Work:
    engine = make_engine(case.config, case.vocabulary)
    state = engine.initial_state(random_weights(case.config, case).items())

    def step(batch: dict[str, Any]) -> None:
        nonlocal state
        state, _, _ = engine.step(state, engine.layout.to_devices(batch), StepScalars.at(0, 1, 1e-5))
        jax.block_until_ready(state)

    return step


def our_writer(case: Case, model: str) -> Work:
    """From the article's ids to text. The steep length penalty keeps every beam going to the last token."""
    config = override(case.config, _WRITERS[model])
    searcher = Searcher(
        SavedModel(config, case.tokenizer, Idf.empty(), random_weights(config, case), {}, None)
    )
    decoding = Decoding(beam=BEAM, max_tokens=TOKENS, length_penalty=10, allow_new_numbers=True)

    def write(batch: dict[str, Any]) -> None:
        jobs = [
            Job("", Source(ids[ids >= 0].tolist(), [], [], [], False), phrases.tolist())
            for ids, phrases in zip(batch["inputs"], batch["phrases"], strict=True)
        ]
        found = searcher.run(jobs, decoding, BEAM, BEAM)
        # An article's groups move in step, so one full headline shows that the search ran to its end.
        lengths = [[len(group[0].tokens) for group in article] for article in found]
        assert all(max(each) == TOKENS for each in lengths), lengths

    return write


def seconds(work: Work, batches: list[dict[str, Any]]) -> float:
    started = time.perf_counter()
    for batch in batches:
        work(batch)
    return time.perf_counter() - started


def our_sides(name: str, case: Case) -> dict[str, Work]:
    if case.trains:
        return {"kh_jax": our_trainer(case)}
    # BERT has no positions left for a prompt.
    return {f"kh_jax, {m}": our_writer(case, m) for m in _WRITERS if m != "prompt" or "t5" in name}


def compare(name: str, case: Case, rounds: int, compiled: bool) -> None:
    dtype, ours = precision.compute_dtype("auto", jax.devices()), our_sides(name, case)
    peers = speed_peers.settings(case, dtype == "bfloat16", compiled)
    sides = ours | peers
    size = sum(len(batch["inputs"]) for batch in case.batches)
    print(f"\n{name}: {len(case.batches)} x {case.batches[0]['inputs'].shape}, {dtype}", flush=True)
    first = {side: seconds(work, case.batches[:1]) for side, work in sides.items()}
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, work in sides.items():
            least = min(min(times[peer], default=float("inf")) for peer in peers)
            if side in ours or min(times[side], default=0) <= _HOPELESS * least:
                times[side].append(seconds(work, case.batches))
    rates = {side: size / statistics.median(found) for side, found in times.items()}
    for side, found in times.items():
        each = ", ".join(f"{size / spent:.3g}" for spent in found)
        print(f"  {side:24}{rates[side]:8.3g} a second  (rounds: {each}; first call {first[side]:.0f} s)")
    for side in ours:
        print(f"  {side} is {rates[side] / max(rates[peer] for peer in peers):.2f} times the fastest peer")
    if case.trains and (peak := peak_flops(dtype)):
        print(f"  MFU {rates['kh_jax'] * case.flops_per_example / peak:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    stages = parser.add_subparsers(dest="stage", required=True)
    prepare, warm, run = map(stages.add_parser, ("prepare", "warm", "run"))
    prepare.add_argument("corpus")
    prepare.add_argument("--scale", type=int, default=1, help="multiplies batch sizes; try 16 on a GPU")
    for stage in (prepare, warm, run):
        stage.add_argument("cases", type=Path)
        stage.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    run.add_argument("--rounds", type=int, default=3)
    run.add_argument("--compile", action="store_true", help="try the peer under torch.compile too")
    args = parser.parse_args()
    known = NAMES if args.stage == "prepare" else sorted(file.stem for file in args.cases.glob("*.npz"))
    if unknown := set(args.names) - set(known):
        parser.error(f"There is no case {unknown.pop()}.")
    if args.stage == "prepare":
        write_cases(args.corpus, args.cases, args.names or NAMES, args.scale)
        return

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    process.start()
    if args.stage == "warm":
        for name in args.names or known:
            case = read_case(args.cases, name)
            spent = sum(seconds(work, case.batches[:1]) for work in our_sides(name, case).values())
            print(f"{name} compiled in {spent:.0f} s.", flush=True)
        return
    print(f"jax {jax.__version__}, torch {torch.__version__}, on {jax.devices()[0].device_kind}")
    for name in args.names or known:
        compare(name, read_case(args.cases, name), args.rounds, args.compile)
        gc.collect()


if __name__ == "__main__":
    main()
