"""From the search's hypotheses to headlines that keep every rule, as it reads in the finished text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kh_jax.decoding.settings import Decoding
from kh_jax.inference.searcher import Hypothesis, Job, Searcher
from kh_jax.metrics.faithfulness import (
    content_stems,
    unsupported_names,
    unsupported_numbers,
    unsupported_quotations,
)
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import contains_phrase, content_words, fold, is_stop_word, words

_QUOTATION_MARKS = frozenset("\"'“”„‘’‚«»‹›")
_IN_MID_AIR = re.compile(r"(\w['’]s|[,:;–—-]|\b(a|an|the|and|or|but|of|to|for|with|from|as|at|by|that))$")


@dataclass(frozen=True)
class Headline:
    """`score` is the log probability over the length penalty. `unsupported` lists the numbers, names and
    quotations in `text` that the article lacks, and a keyphrase of the user's that it lacks. Where headlines
    are checked, `support` is the probability that the article's sentence `evidence` entails this one."""

    text: str
    keyphrase: str | None
    score: float
    unsupported: tuple[str, ...] = ()
    _tokens: tuple[int, ...] = field(default=(), repr=False, compare=False)
    support: float | None = None
    evidence: str | None = None

    def __str__(self) -> str:
        return self.text


def identity(text: str) -> tuple[str, ...]:
    return tuple(words(fold(text)))


def candidates(
    offers: Iterable[Hypothesis], phrase: str | None, job: Job, searcher: Searcher, decoding: Decoding
) -> Iterator[Headline]:
    """The tokens that put a hypothesis at fault are banned from the job's next search."""
    # What the user asks for may be written, and is flagged as a whole.
    known = f"{job.article}\n\n{phrase or ''}"
    lacking = (
        [phrase]
        if phrase and job.given and lacks_phrase(job.article, phrase, searcher.runner.features.language)
        else []
    )
    for text, score, tokens in offers:
        if not _keeps_rules(text, phrase, decoding):
            continue
        numbers, quoted = unsupported_numbers(text, known), unsupported_quotations(text, job.article)
        faults = [word for word in decoding.banned_words if contains_phrase(text, word)]
        faults += [] if decoding.allow_new_numbers else numbers
        if faults:
            job.banned |= {id_ for id_ in tokens if _is_part(searcher.tokenizer.piece(id_), faults)}
        elif quoted and decoding.check_quotations:
            marks = _QUOTATION_MARKS.difference(*filter(None, job.phrases))
            job.banned |= {id_ for id_ in tokens if not marks.isdisjoint(searcher.tokenizer.piece(id_))}
        else:
            flagged = (*numbers, *unsupported_names(text, known), *(f'"{each}"' for each in quoted), *lacking)
            yield Headline(text, phrase, score, flagged, tokens)


def lacks_phrase(article: str, phrase: str, language: str) -> bool:
    """Its words may stand apart in the article, or in other forms."""
    return not contains_phrase(article, phrase) and bool(
        content_stems(phrase, language) - content_stems(article, language)
        or unsupported_numbers(phrase, article)
    )


def blemishes(text: str, language: str) -> tuple[bool, ...]:
    """What an editor would send back, worst first: a quotation or bracket left open, an end in mid-air, and
    a word said twice."""
    opened, closed = len(re.findall(r"(?<!\S)['‘](?=\w)", text)), len(re.findall(r"(?<=\S)['’](?!\w)", text))
    unclosed = (
        opened > closed or text.count("(") != text.count(")") or len(re.findall('["“”]', text)) % 2 == 1
    )
    content = content_words(text, language)
    in_mid_air = _IN_MID_AIR.search(text) if language == ENGLISH else is_stop_word(text.split()[-1], language)
    return unclosed, bool(in_mid_air), len(set(content)) < len(content)


def _is_part(piece: str, faults: list[str]) -> bool:
    part = fold(piece).strip(" $%.,()-")
    return bool(part) and any(
        part in fold(fault).split() or (part[0].isdigit() and part in fault) for fault in faults
    )


def _keeps_rules(text: str, phrase: str | None, decoding: Decoding) -> bool:
    count = len(words(text))
    masked = "#" in text  # Digits that were not refilled are no words to `words`, and were to the search.
    return (
        (masked or count >= decoding.min_words)
        and "\ufffd" not in text  # Bytes that make no character.
        and count <= (decoding.max_words or count)
        and len(text) <= (decoding.max_characters or len(text))
        and not (phrase and decoding.require_keyphrase and not contains_phrase(text, phrase))
    )
