"""The flags that change a run's decoding defaults."""

import argparse
from typing import Any

_NUMBERS = {
    "beam": (int, "N", "beam width; at least 3 when the keyphrase is required"),
    "length_penalty": (float, "X", "higher gives longer headlines"),
    "min_words": (int, "N", "fewest words"),
    "max_words": (int, "N", "most words"),
    "max_characters": (int, "N", "most characters; the search meets this, nothing is cut"),
    "diversity": (float, "X", "the sibling penalty of diverse beam search"),
    "top_p": (float, "P", "sample from this much of the probability, in place of searching"),
    "min_support": (float, "P", "with --check, leave out headlines that have less support; 0 keeps all"),
    "seed": (int, "N", "for sampling"),
}
_SWITCHES = {
    "require_keyphrase": "make every headline contain its keyphrase",
    "stop_early": "end a search once no beam leads at its present length, as transformers does",
    "allow_new_numbers": "let headlines hold numbers that the article lacks",
    "refill_digits": "for a model that writes digits as #, take them from the article",
    "free_first": "write the first headline with no keyphrase; train with Features.absent_share for that",
    "free_candidates": "with --check, let headlines written for no keyphrase compete with the others",
    "check": "score candidates with an entailment model, and return the best that pass",
    "check_quotations": "pass over a headline whose quoted words the article does not quote",
}


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "decoding", "The defaults are the run's own, from its Decoding section."
    )
    for name, (kind, metavar, summary) in _NUMBERS.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=summary)
    for name, summary in _SWITCHES.items():
        group.add_argument("--" + name.replace("_", "-"), action=argparse.BooleanOptionalAction, help=summary)
    group.add_argument("--case", choices=("as_written", "sentence", "title"), help="the headlines' capitals")
    group.add_argument(
        "--ban",
        dest="banned_words",
        action="append",
        metavar="WORD",
        help="a word or phrase to keep out, in any of its forms; may be repeated",
    )


def decoding_changes(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value
        for name in (*_NUMBERS, *_SWITCHES, "case", "banned_words")
        if (value := getattr(args, name)) is not None
    }
