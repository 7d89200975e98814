"""Formats an article's headlines, or its error, as JSON or as text for the terminal."""

import json
from typing import TYPE_CHECKING, Any

from kh_jax.text.escaping import for_terminal

if TYPE_CHECKING:
    from kh_jax.inference.pipeline import Outcome


def as_json(id_: str, outcome: "Outcome") -> str:
    return json.dumps(as_object(id_, outcome), ensure_ascii=False)


def as_object(id_: str, outcome: "Outcome") -> dict[str, Any]:
    """Returns an article's result as a JSON object.

    "unsupported" lists the numbers, names and quotations of a headline that the article lacks. "support" is
    its entailment score against the article's sentences in "evidence". "faults" lists the limits and rules
    that a user's own headline breaks. "why_fewer" says why there are fewer headlines than were requested.
    """
    headlines = [
        {"text": h.text, "keyphrase": h.keyphrase, "score": round(h.score, 4), "unsupported": h.unsupported}
        | ({} if h.support is None else {"support": round(h.support, 4), "evidence": h.evidence})
        | ({"faults": h.faults} if h.faults else {})
        for h in outcome.headlines
    ]
    notes = {"why_fewer": outcome.why_fewer, "error": outcome.error}
    return {"id": id_, "headlines": headlines} | {name: note for name, note in notes.items() if note}


def as_text(title: str, outcome: "Outcome") -> str:
    lines = [for_terminal(title)]
    for number, headline in enumerate(outcome.headlines, 1):
        notes = f"  [{for_terminal(headline.keyphrase)}]" if headline.keyphrase else ""
        if headline.unsupported:
            notes += f"  (not in the article: {for_terminal(', '.join(headline.unsupported))})"
        if headline.support is not None:
            notes += f"  support {headline.support:.2f}"
        # The user supplied this headline for scoring, so it has no generated tokens.
        if not headline._tokens:
            notes += f"  score {headline.score:.2f}" + "".join(
                f"  ({for_terminal(fault)})" for fault in headline.faults
            )
        lines.append(f"  {number}. {for_terminal(headline.text)}{notes}")
    if outcome.why_fewer:
        lines.append(f"  {for_terminal(outcome.why_fewer)}")
    return "\n".join([*lines, f"  error: {for_terminal(outcome.error)}"] if outcome.error else lines)
