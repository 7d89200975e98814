"""Formats the scores of one evaluation as plain text, for the terminal."""

from collections.abc import Sequence
from typing import Any

# Not imported from `metrics`, since the command line loads this module at start-up.
_ROUGES = ("rouge1", "rouge2", "rougeL")


def _table(header: Sequence[str], rows: dict[str, Sequence[float | None]], digits: int = 2) -> list[str]:
    width = max(map(len, [header[0], *rows]))
    lines = [
        name.ljust(width) + "".join(f"{'-':>12}" if x is None else f"{x:12.{digits}f}" for x in values)
        for name, values in rows.items()
    ]
    return [header[0].ljust(width) + "".join(f"{name:>12}" for name in header[1:]), *lines, ""]


def _k_values(scores: dict[str, Any], metric: str) -> list[str]:
    """Returns each K for which `scores` has the key "METRIC@K"."""
    return [name.split("@")[1] for name in scores if name.startswith(f"{metric}@")]


def headline_table(scores: dict[str, Any], measure: str = "f1") -> str:
    """Formats a headline model's scores.

    `measure` is what the first table shows: "f1", or "recall" for ROUGE with a length limit.
    `scores["own"]`, if present, holds the scores of the user's custom metrics.
    """
    systems = {
        "first headline": scores,
        "lead (first 10 words)": scores["lead"],
        "prefix (first sentence)": scores["prefix"],
    }
    names = ("ROUGE-1", "ROUGE-2", "ROUGE-L")
    lines = [f"ROUGE: {scores['rouge_variant']}", ""]
    rows = {
        name: [system_scores[rouge][measure] for rouge in _ROUGES] for name, system_scores in systems.items()
    }
    lines += _table(["F1" if measure == "f1" else "Recall", *names], rows)  # type: ignore[arg-type]
    # K=1 is skipped, because the first table has shown the first headline.
    if ks := _k_values(scores, "rouge1")[1:]:
        columns = [*_ROUGES, "distinct1", "distinct2"]
        rows = {f"best of {k}": [scores.get(f"{name}@{k}") for name in columns] for k in ks}
        lines += _table(["Oracle F1", *names, "Distinct-1", "Distinct-2"], rows)  # type: ignore[arg-type]
    if "own" in scores:
        lines += _table(["Your metrics", ""], {name: [value] for name, value in scores["own"].items()}, 4)
    if "retrieval" in scores:
        hits = [f"hit@{n}" for n in (1, 3, 5, 10)]
        lines += _table(
            ["Retrieval", *hits], {k: [row[hit] for hit in hits] for k, row in scores["retrieval"].items()}
        )
    number_rate = f"{scores['unsupported_number']:.1f}%"
    if "unsupported" in scores:
        name_rate = f"{scores['unsupported_name']:.1f}%"
        unsupported_note = (
            f"{scores['unsupported']:.1f}% have a number ({number_rate}) or a name ({name_rate}) "
            "that the article lacks."
        )
    else:
        unsupported_note = (
            f"{number_rate} have a number that the article lacks. Names are counted only for cased models."
        )
    lines.append(f"Headlines average {scores['mean_words']:.1f} words. {unsupported_note}")
    if "copied_pairs" in scores:
        lines.append(f"{scores['copied_pairs']:.1f}% of their bigrams occur in the article.")
    if "contains_keyphrase" in scores:
        lines.append(f"{scores['contains_keyphrase']:.1f}% contain their keyphrase.")
    if "supported" in scores or scores.get("unanswered"):
        lines.append(
            f"An article gets {scores['headlines_per_article']:.2f} headlines that pass the entailment "
            f"check. {scores['unanswered']} articles get none, and score 0."
        )
    return "\n".join(lines)


def keyphrase_table(by_method: dict[str, dict[str, float]]) -> str:
    first = next(iter(by_method.values()))
    columns = [f"{metric}@{k}" for metric in ("em", "recall") for k in _k_values(first, "recall")]
    header = ["Keyphrases", *(name.replace("em", "EM").replace("recall", "R") for name in columns)]
    lines = _table(
        header, {method: [scores.get(name) for name in columns] for method, scores in by_method.items()}
    )
    lines.append(
        f"EM counts the {first['em_rows']:.0f} articles whose gold phrase has 2 to 4 words; "
        f"R counts {first['recall_rows']:.0f} articles."
    )
    return "\n".join(lines)
