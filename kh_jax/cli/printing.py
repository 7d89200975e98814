"""Headlines on standard output."""

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kh_jax.inference.headliner import Outcome


def plain(text: str) -> str:
    """One line, without the control characters that would drive a terminal."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def as_json(id_: str, outcome: "Outcome") -> str:
    headlines = [
        {"text": h.text, "keyphrase": h.keyphrase, "score": round(h.score, 4), "unsupported": h.unsupported}
        | ({} if h.support is None else {"support": round(h.support, 4), "evidence": h.evidence})
        for h in outcome.headlines
    ]
    row: dict[str, Any] = {"id": id_, "headlines": headlines}
    return json.dumps(row | ({"error": outcome.error} if outcome.error else {}), ensure_ascii=False)


def as_text(title: str, outcome: "Outcome") -> str:
    lines = [plain(title)]
    for number, headline in enumerate(outcome.headlines, 1):
        notes = f"  [{plain(headline.keyphrase)}]" if headline.keyphrase else ""
        if headline.unsupported:
            notes += f"  (not in the article: {plain(', '.join(headline.unsupported))})"
        if headline.support is not None:
            notes += f"  support {headline.support:.2f}"
        lines.append(f"  {number}. {plain(headline.text)}{notes}")
    return "\n".join([*lines, f"  error: {plain(outcome.error)}"] if outcome.error else lines)
