"""Decides by its content whether a column holds a field, where its name leaves that open."""

import copy
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading.cleaning import clean_line
from kh_jax.reading.columns import FLAGS, USUAL_NAMES, Candidate, plain
from kh_jax.reading.extra_columns import cell_text
from kh_jax.reading.fields import as_list, as_text
from kh_jax.reading.generated import is_generated
from kh_jax.reading.rows import ReadOptions, Row
from kh_jax.text.words import content_words, fold, words

log = logging.getLogger(__name__)

_ROWS_JUDGED = 100
_MAX_HEADLINE_WORDS = 30
_CITATION = re.compile(r"https?:|www\.|\bdoi\b|\bet al\b|\b(?:pp?|vol)\. ?\d|[(,.] ?(?:19|20)\d\d[).;]", re.I)


def settle(rows: Iterator[Row], options: ReadOptions, changed: Counter[str]) -> Iterator[Row]:
    """Turns each `Candidate` cell into its field, or drops it. A column is judged once for each header, on
    the hundred rows from its first filled cell on."""
    (rows,) = itertools.tee(rows, 1)
    verdicts: dict[tuple[Any, ...], dict[Candidate, bool]] = {}
    for row in rows:
        is_new = (header := tuple(row.names.items())) not in verdicts
        fits = verdicts.setdefault(header, {})
        candidates = [key for key in row.names if isinstance(key, Candidate)]
        for candidate in candidates:
            if candidate not in fits and _items(row, candidate):
                ahead = itertools.islice(copy.copy(rows), _ROWS_JUDGED - 1)
                sample = [each for each in (row, *ahead) if each.names == row.names]
                fits[candidate] = _holds_field(
                    candidate, [each for each in sample if _items(each, candidate)]
                )
                is_new = True
        # Of two columns that fit, the one with the more usual name comes last, and wins.
        for candidate in sorted(candidates, key=_rank, reverse=True):
            if fits.get(candidate):
                row.cells[candidate.field] = _fitting_cell(row, candidate, changed)
            del row.cells[candidate]
        if is_new and row.names:
            _report(row, fits, options)
        yield row


def _rank(candidate: Candidate) -> int:
    return USUAL_NAMES[candidate.field].index(plain(candidate.name))


def _text(row: Row, key: Any) -> str:
    try:
        return clean_line(as_text(row.cells.get(key))[:100_000], Counter())
    except TypeError:
        return ""


def _items(row: Row, candidate: Candidate) -> list[str]:
    if candidate.field in ("article", "headline"):
        return list(filter(None, [_text(row, candidate)]))
    try:
        items = as_list(row.cells[candidate], delimited=candidate.field == "keyphrases")
    except TypeError:
        items = [cell_text(row.cells[candidate])]
    return [text for item in items if (text := clean_line(item, Counter()))]


def _holds_field(candidate: Candidate, sample: Sequence[Row]) -> bool:
    if candidate.field == "keyphrases":
        return 2 * sum(bool(_phrases_in_story(row, candidate)) for row in sample) > len(sample)
    if candidate.field == "references":
        fitting = [_is_headline(item, _story(row)) for row in sample for item in _items(row, candidate)[:10]]
        return 2 * sum(fitting) > len(fitting)
    if candidate.field == "headline" and is_generated(sample[0].cells):
        return False  # The model's headlines are the ones that count.
    # A `title` beside a `headline`, or a `text` beside an `article`.
    pairs = [(_text(row, candidate.field), _text(row, candidate)) for row in sample]
    usual, rival = (statistics.median(map(len, texts)) for texts in zip(*pairs, strict=True))
    if not any(first for first, _ in pairs):
        return True
    if candidate.field == "article" and usual >= min(rival, 200):
        return False
    if candidate.field == "headline":
        if 2 * sum(_is_standfirst(first, second) for first, second in pairs) > len(pairs):
            return True
        # A page's title is often its headline with the site's name.
        if 2 * sum(bool(a) and (fold(a) in fold(b) or _is_standfirst(b, a)) for a, b in pairs) > len(pairs):
            return False
    names = f"{sample[0].names[candidate.field]!r} and {candidate.name!r}"
    raise UserError(
        f"{sample[0].where}: the columns {names} could each hold the {candidate.field}. "
        f"Choose one with {FLAGS[candidate.field]}."
    )


def _story(row: Row) -> str:
    fields = ("headline", "article")
    keys = [key for key in row.cells if getattr(key, "field", key) in fields]
    return "\n".join(_text(row, key) for key in keys)


def _phrases_in_story(row: Row, candidate: Candidate) -> list[str]:
    story = fold(_story(row)).replace("-", " ")
    phrases = [phrase for phrase in _items(row, candidate) if any(map(str.isalpha, phrase))]
    return [phrase for phrase in phrases if _starts_a_word(fold(phrase).replace("-", " "), story)]


def _starts_a_word(phrase: str, story: str) -> bool:
    """ "fare" is in "fares", but "art" not in "start". Other scripts may write no spaces between words."""
    at = story.find(phrase)
    while at > 0 and story[at - 1].isascii() and story[at - 1].isalnum():
        at = story.find(phrase, at + 1)
    return at >= 0


def _is_headline(text: str, story: str) -> bool:
    """A headline is short, and about its story. Words are compared by their first letters, for any
    language's endings."""
    told = {fold(word)[:4] for word in words(story)}
    shared = [fold(word)[:4] in told for word in content_words(text)]
    is_short = 1 < len(shared) <= _MAX_HEADLINE_WORDS
    return is_short and 3 * sum(shared) >= len(shared) and not _CITATION.search(text)


def _is_standfirst(text: str, headline: str) -> bool:
    return len(text) > 1.5 * len(headline) > 0 and text.rstrip("\"'”’»").endswith((".", "。", "।"))


def _fitting_cell(row: Row, candidate: Candidate, changed: Counter[str]) -> Any:
    """A site's tags may stand among real keyphrases, and would be forced into headlines."""
    if candidate.field != "keyphrases":
        return row.cells[candidate]
    phrases = _phrases_in_story(row, candidate)
    if others := len(_items(row, candidate)) - len(phrases):
        changed["keywords left out, as their article and headline lack them"] += others
    return phrases


def _report(row: Row, fits: dict[Candidate, bool], options: ReadOptions) -> None:
    """These are warnings, since a worker process prints nothing less."""
    used = {field: name for field, name in row.names.items() if field in USUAL_NAMES}
    used |= {each.field: each.name for each in sorted(fits, key=_rank, reverse=True) if fits[each]}
    parts = ", ".join(f"{field} from {used[field]!r}" for field in USUAL_NAMES if field in used)
    unused = "".join(
        f" {each.name!r} does not look like {each.field}, and is used only with {FLAGS[each.field]}."
        for each in fits
        if each.field not in used
    )
    reported = options.reported_headers
    if (unused and reported is None) or (reported is not None and parts + unused not in reported):
        log.warning("Columns of %s: %s.%s", row.where.partition(", ")[0], parts, unused)
        if reported is not None:
            reported.add(parts + unused)
