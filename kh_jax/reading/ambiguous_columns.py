"""Decides from a column's content whether it holds a field, when its name alone is ambiguous.

A field is a part of an example, such as its article, headline or keyphrases. A column called "keywords" may
hold keyphrases or a site's tags, and "references" may hold more headlines or citations.
`columns.find_columns` marks such a column as a `Candidate`, and this module accepts or rejects it from a
sample of rows. A row's `cells` are keyed by field or by `Candidate`, and its `names` map the same keys to the
file's column names.
"""

import copy
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading.cells import as_list, as_text
from kh_jax.reading.cleaning import clean_line
from kh_jax.reading.columns import FLAGS, USUAL_NAMES, Candidate, normalize_column_name
from kh_jax.reading.extra_columns import cell_text
from kh_jax.reading.generated import is_generate_output
from kh_jax.reading.rows import ReadOptions, Row
from kh_jax.text.words import content_words, fold, words

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 100
_MAX_HEADLINE_WORDS = 30
# Signs of a citation: a URL, "doi", "et al", "pp. 12", "vol. 3", or a year as in "(2019)".
_CITATION = re.compile(r"https?:|www\.|\bdoi\b|\bet al\b|\b(?:pp?|vol)\. ?\d|[(,.] ?(?:19|20)\d\d[).;]", re.I)


def resolve_candidates(rows: Iterator[Row], options: ReadOptions, changed: Counter[str]) -> Iterator[Row]:
    """Yields the rows with each `Candidate` cell either stored under its field or removed.

    A column is judged once for each header, from the `_SAMPLE_ROWS` rows that start at its first non-empty
    cell. Changes to the cells are counted in `changed`.
    """
    # A `tee` iterator can be copied, which lets us look ahead without consuming rows.
    (rows,) = itertools.tee(rows, 1)
    verdicts: dict[tuple[Any, ...], dict[Candidate, bool]] = {}
    for row in rows:
        should_log = (header := tuple(row.names.items())) not in verdicts
        accepted = verdicts.setdefault(header, {})
        candidates = [key for key in row.names if isinstance(key, Candidate)]
        for candidate in candidates:
            if candidate not in accepted and _items(row, candidate):
                ahead = itertools.islice(copy.copy(rows), _SAMPLE_ROWS - 1)
                sample = [other for other in (row, *ahead) if other.names == row.names]
                accepted[candidate] = _holds_field(
                    candidate, [other for other in sample if _items(other, candidate)]
                )
                should_log = True
        # If two columns are accepted for one field, the one with the more usual name is stored last and wins.
        for candidate in sorted(candidates, key=_name_rank, reverse=True):
            if accepted.get(candidate):
                row.cells[candidate.field] = _accepted_cell(row, candidate, changed)
            del row.cells[candidate]
        if should_log and row.names:
            _log_columns(row, accepted, options)
        yield row


def _name_rank(candidate: Candidate) -> int:
    return USUAL_NAMES[candidate.field].index(normalize_column_name(candidate.name))


def _text(row: Row, key: Any) -> str:
    try:
        return clean_line(as_text(row.cells.get(key))[:100_000], Counter())
    except TypeError:
        return ""


def _items(row: Row, candidate: Candidate) -> list[str]:
    """Returns the non-empty texts in the candidate's cell."""
    if candidate.field in ("article", "headline"):
        return list(filter(None, [_text(row, candidate)]))
    try:
        items = as_list(row.cells[candidate], delimited=candidate.field == "keyphrases")
    except TypeError:
        items = [cell_text(row.cells[candidate])]
    return [text for item in items if (text := clean_line(item, Counter()))]


def _holds_field(candidate: Candidate, sample: Sequence[Row]) -> bool:
    """Whether most rows of `sample` have the candidate's field in its column.

    Raises:
        UserError: if the content cannot decide between two columns for the article or the headline.
    """
    if candidate.field == "keyphrases":
        return 2 * sum(bool(_phrases_in_text(row, candidate)) for row in sample) > len(sample)
    if candidate.field == "references":
        are_headlines = [
            _is_headline(item, _headline_and_article(row))
            for row in sample
            for item in _items(row, candidate)[:10]
        ]
        return 2 * sum(are_headlines) > len(are_headlines)
    if candidate.field == "headline" and is_generate_output(sample[0].cells):
        return False  # In the output of `generate`, the generated headlines are read instead.
    # The candidate competes with the column that has the field's usual name: a `title` with a `headline`, or
    # a `text` with an `article`.
    pairs = [(_text(row, candidate.field), _text(row, candidate)) for row in sample]
    usual_length, candidate_length = (
        statistics.median(map(len, texts)) for texts in zip(*pairs, strict=True)
    )
    if not any(usual for usual, _ in pairs):
        return True
    if candidate.field == "article" and usual_length >= min(candidate_length, 200):
        return False
    if candidate.field == "headline":
        if 2 * sum(_is_standfirst(usual, rival) for usual, rival in pairs) > len(pairs):
            return True
        # A page's title is often its headline with the site's name.
        num_usual_headlines = sum(
            fold(usual) in fold(rival) or _is_standfirst(rival, usual) for usual, rival in pairs if usual
        )
        if 2 * num_usual_headlines > len(pairs):
            return False
    names = f"{sample[0].names[candidate.field]!r} and {candidate.name!r}"
    raise UserError(
        f"{sample[0].where}: the columns {names} could each hold the {candidate.field}. "
        f"Choose one with {FLAGS[candidate.field]}."
    )


def _headline_and_article(row: Row) -> str:
    keys = [key for key in row.cells if getattr(key, "field", key) in ("headline", "article")]
    return "\n".join(_text(row, key) for key in keys)


def _phrases_in_text(row: Row, candidate: Candidate) -> list[str]:
    """Returns the candidate's phrases that occur in the row's headline or article."""
    row_text = fold(_headline_and_article(row)).replace("-", " ")
    phrases = [phrase for phrase in _items(row, candidate) if any(map(str.isalpha, phrase))]
    return [phrase for phrase in phrases if _starts_a_word(fold(phrase).replace("-", " "), row_text)]


def _starts_a_word(phrase: str, row_text: str) -> bool:
    """Whether `phrase` occurs at the start of a word: "fare" does in "fares", but "art" does not in "start".

    Only ASCII letters and digits count as a word's inside, because other scripts may not use spaces.
    """
    index = row_text.find(phrase)
    while index > 0 and row_text[index - 1].isascii() and row_text[index - 1].isalnum():
        index = row_text.find(phrase, index + 1)
    return index >= 0


def _is_headline(text: str, row_text: str) -> bool:
    """Whether `text` is short, is not a citation, and has a third of its content words in `row_text`.

    Words are compared by their first four letters, which ignores the endings of any language.
    """
    prefixes = {fold(word)[:4] for word in words(row_text)}
    shared = [fold(word)[:4] in prefixes for word in content_words(text)]
    is_short = 1 < len(shared) <= _MAX_HEADLINE_WORDS
    return is_short and 3 * sum(shared) >= len(shared) and not _CITATION.search(text)


def _is_standfirst(text: str, headline: str) -> bool:
    """Whether `text` is the summary under a headline: much longer than it, and ending in a full stop."""
    return len(text) > 1.5 * len(headline) > 0 and text.rstrip("\"'”’»").endswith((".", "。", "।"))


def _accepted_cell(row: Row, candidate: Candidate, changed: Counter[str]) -> Any:
    """Returns the cell of an accepted column, without keyphrases that the headline and article both lack.

    Those are usually a site's tags, and would otherwise be forced into generated headlines.
    """
    if candidate.field != "keyphrases":
        return row.cells[candidate]
    phrases = _phrases_in_text(row, candidate)
    if num_dropped := len(_items(row, candidate)) - len(phrases):
        changed["keywords left out, as their article and headline lack them"] += num_dropped
    return phrases


def _log_columns(row: Row, accepted: dict[Candidate, bool], options: ReadOptions) -> None:
    """Logs which column each field is read from.

    The message is a warning, because the worker processes of `prepare` do not print INFO messages.
    """
    used = {field: name for field, name in row.names.items() if field in USUAL_NAMES}
    used |= {
        candidate.field: candidate.name
        for candidate in sorted(accepted, key=_name_rank, reverse=True)
        if accepted[candidate]
    }
    summary = ", ".join(f"{field} from {used[field]!r}" for field in USUAL_NAMES if field in used)
    unused = "".join(
        f" {candidate.name!r} does not look like {candidate.field}, and is used only with "
        f"{FLAGS[candidate.field]}."
        for candidate in accepted
        if candidate.field not in used
    )
    # Given a set, each distinct message is logged once. Given None, only a rejected column is logged.
    reported = options.logged_column_choices
    if (unused and reported is None) or (reported is not None and summary + unused not in reported):
        log.warning("Columns of %s: %s.%s", row.where.partition(", ")[0], summary, unused)
        if reported is not None:
            reported.add(summary + unused)
