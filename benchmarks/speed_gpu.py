"""speed.py at an accelerator's sizes, on invented batches: no corpus, network, gin or TensorFlow.

    python benchmarks/speed_gpu.py [NAME...] [--compile] [--small]

The cases first compile side by side, into the compile cache. Then each is timed with the card to itself, in a
process of its own. Weights are random and batches are full, so these are rates without padding.
Name one case at a time if they do not fit on the card together, or to have kernels tuned on a quiet card.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from paper_sizes import HEADLINES, invented_tokenizer, sized
from speed_cases import Case, write_case

from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.batches import max_length_shapes

# Rows in a batch, where they are not the size's own, and batches in a round.
_CASES = {
    "train-bert_base": (None, 8),
    "train-flan_t5_base": (None, 8),
    "train-summ_hieratt": (None, 16),
    "generate-bert_base": (128, 1),
}
_SMALL_BACKBONE = {
    "width": 32,
    "heads": 2,
    "head_width": 16,
    "mlp_width": 64,
    "encoder_layers": 1,
    "decoder_layers": 1,
}


def invented(name: str, small: bool) -> Case:
    (job, size), (rows, count) = name.split("-"), _CASES[name]
    changes: dict[str, Any] = {"Training.batch_size": rows} if rows else {}
    if small:
        narrow = {f"Backbone.{setting}": value for setting, value in _SMALL_BACKBONE.items()}
        changes = {"Training.batch_size": 2, "Features.source_length": 16}
        changes |= {"CoarseToFine.width": 48} if size == "summ_hieratt" else narrow
    config, random = sized(size, changes), np.random.default_rng(0)
    tokenizer, shapes = invented_tokenizer(config), max_length_shapes(config, ExtraFeatures())
    if job == "generate":
        shapes = {"inputs": shapes["inputs"], "keyphrases": (config.training.batch_size, HEADLINES, 3)}
    batches: list[dict[str, Any]] = [
        {key: random.integers(3, tokenizer.size, shape, np.int32) for key, shape in shapes.items()}
        for _ in range(count)
    ]
    for batch in batches if job == "generate" else ():
        batch["phrases"] = np.array(
            [list(map(tokenizer.decode, own)) for own in batch["keyphrases"].tolist()]
        )
    return Case(config, tokenizer, batches)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_CASES)}")
    parser.add_argument(
        "--compile", action="store_true", help="try the peer under torch.compile: minutes more"
    )
    parser.add_argument("--small", action="store_true", help="tiny models, to try this script on a CPU")
    args = parser.parse_args()
    if unknown := set(args.names) - set(_CASES):
        parser.error(f"There is no case {unknown.pop()}.")
    names = args.names or list(_CASES)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_case(Path(folder), name, invented(name, args.small))
        speed = [sys.executable, str(Path(__file__).with_name("speed.py"))]
        warming = [subprocess.Popen([*speed, "warm", folder, name]) for name in names]
        statuses = [each.wait() for each in warming]
        statuses += [
            subprocess.call([*speed, "run", folder, name, *["--compile"] * args.compile]) for name in names
        ]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
