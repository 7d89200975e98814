"""The flags that change a run's decoding defaults."""

import argparse
from typing import Any

# The keys of both tables are fields of `Decoding`. Here each has its type, metavar and help.
_NUMERIC_FLAGS = {
    "beam": (
        int,
        "N",
        "the beam width for each keyphrase; it is raised if needed, to give an article at least -k beams "
        "in total and, with --require-keyphrase, each keyphrase at least 3",
    ),
    "length_penalty": (float, "X", "the exponent of the length penalty; higher gives longer headlines"),
    "min_words": (int, "N", "the minimum number of words in a headline"),
    "max_words": (int, "N", "the maximum number of words in a headline"),
    "max_characters": (
        int,
        "N",
        "the maximum number of characters in a headline; met by the search, not by truncation",
    ),
    "diversity": (float, "X", "the sibling penalty of diverse beam search; 0 turns it off"),
    "top_p": (float, "P", "use nucleus sampling with this probability mass, instead of beam search"),
    "min_support": (
        float,
        "P",
        "with --check, drop headlines whose entailment score is below this; 0 keeps all",
    ),
    "seed": (int, "N", "the random seed for sampling with --top-p"),
}
_BOOLEAN_FLAGS = {
    "require_keyphrase": "make every headline contain its keyphrase",
    "stop_early": "end the search once no unfinished beam would win at its current length, as "
    "transformers does",
    "allow_new_numbers": "allow numbers in a headline that are not in the article",
    "refill_digits": "for a model that writes each digit as #, fill in the digits from the article",
    "free_first": "generate the first headline without a keyphrase; for models trained with "
    "some keyphrases left empty (Features.absent_share)",
    "free_candidates": "with --check, add headlines generated without a keyphrase to the candidates",
    "check": "score candidates with an entailment model, and keep the best that reach --min-support",
    "check_quotations": "reject a headline that has a quotation which is not quoted in the article",
}


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "decoding", "Each flag defaults to the value in the Decoding section of the model's config."
    )
    for name, (kind, metavar, summary) in _NUMERIC_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=summary)
    for name, summary in _BOOLEAN_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), action=argparse.BooleanOptionalAction, help=summary)
    group.add_argument(
        "--case",
        choices=("as_written", "sentence", "title"),
        help="how to capitalise the headlines; as_written keeps the model's output",
    )
    group.add_argument(
        "--ban",
        dest="banned_words",
        action="append",
        metavar="WORD",
        help="a word or phrase that no headline may contain, even inflected; may be repeated",
    )


def decoding_changes(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `Decoding` that the flags override, with their values."""
    return {
        name: value
        for name in (*_NUMERIC_FLAGS, *_BOOLEAN_FLAGS, "case", "banned_words")
        if (value := getattr(args, name)) is not None
    }
