"""Chooses K different headlines that keep every rule, as it reads in the finished text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kh_jax.decoding.beam_search import LEAST_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding
from kh_jax.inference.searcher import Hypothesis, Job, Searcher
from kh_jax.metrics.faithfulness import unsupported_names, unsupported_numbers
from kh_jax.text.words import STOP_WORDS, contains_phrase, fold, word_parts, words

_ATTEMPTS = 4
_MOST_OVERLAP = 0.75
_IN_MID_AIR = re.compile(r"(\w['’]s|[,:;–—-]|\b(a|an|the|and|or|but|of|to|for|with|from|as|at|by|that))$")


@dataclass(frozen=True)
class Headline:
    """`score` is the log probability over the length penalty. `unsupported` lists the numbers and names in
    `text` that the article lacks."""

    text: str
    keyphrase: str | None
    score: float
    unsupported: tuple[str, ...] = ()
    _tokens: tuple[int, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


def write(searcher: Searcher, jobs: Sequence[Job], k: int, decoding: Decoding) -> list[list[Headline]]:
    """Up to `k` headlines for each job. Its keyphrases take turns, so a shorter list is a prefix of a longer.

    The search counts tokens, and the rules speak of text. So each headline is checked once more here, and an
    article that is left short is searched again without the tokens at fault, at last with a wider beam.
    """
    chosen: list[list[Headline | None]] = [[None] * k for _ in jobs]
    fewest = min((len(job.phrases) for job in jobs), default=1)
    groups, needed = max((len(job.phrases) for job in jobs), default=1), -(-k // fewest)
    beams = max(decoding.beam, needed, LEAST_CONSTRAINED_BEAMS * decoding.require_keyphrase)
    needed = beams if decoding.polish else needed
    short = list(range(len(jobs)))
    for attempt in range(_ATTEMPTS):
        if attempt == _ATTEMPTS - 1:
            beams = needed = 2 * max(beams, k)
        found = searcher.run([jobs[number] for number in short], decoding, groups, beams, needed, attempt)
        for number, hypotheses in zip(short, found, strict=True):
            _fill(chosen[number], hypotheses, jobs[number], searcher, decoding)
        if not (short := [number for number in short if None in chosen[number]]):
            break
    return [[headline for headline in headlines if headline] for headlines in chosen]


def _identity(text: str) -> tuple[str, ...]:
    return tuple(words(fold(text)))


def _fill(
    places: list[Headline | None],
    found: list[list[Hypothesis]],
    job: Job,
    searcher: Searcher,
    decoding: Decoding,
) -> None:
    for place, headline in enumerate(places):
        if headline:
            continue
        taken = {_identity(other.text) for other in places if other}
        phrase = job.phrases[place % len(job.phrases)]
        # What the user asks for counts as known.
        known = f"{job.article}\n\n{phrase or ''}"
        offers = found[place % len(job.phrases)]
        if decoding.polish:
            others = [other.text for other in places if other]
            offers = sorted(offers, key=lambda offer: _blemishes(offer.text, others))
        for text, score, tokens in offers:
            if _identity(text) in taken or not _keeps_rules(text, phrase, decoding):
                continue
            numbers = unsupported_numbers(text, known)
            if numbers and not decoding.allow_new_numbers:
                job.banned |= {id_ for id_ in tokens if _is_part(searcher.tokenizer.piece(id_), numbers)}
                continue
            places[place] = Headline(text, phrase, score, (*numbers, *unsupported_names(text, known)), tokens)
            break


def _blemishes(text: str, others: Sequence[str]) -> tuple[bool, ...]:
    """What an editor would send back, worst first: a quotation or bracket left open, an end in mid-air,
    a word said twice, and nearly the words of an earlier headline."""
    opened, closed = len(re.findall(r"(?<!\S)['‘](?=\w)", text)), len(re.findall(r"(?<=\S)['’](?!\w)", text))
    unclosed = (
        opened > closed or text.count("(") != text.count(")") or len(re.findall('["“”]', text)) % 2 == 1
    )
    content = _content_words(text)
    own = set(content)
    alike = any(
        len(own & theirs) > _MOST_OVERLAP * len(own | theirs)
        for theirs in map(set, map(_content_words, others))
    )
    return unclosed, bool(_IN_MID_AIR.search(text)), len(own) < len(content), alike


def _content_words(text: str) -> list[str]:
    return [part for part, _, _ in word_parts(text) if part[0].isalnum() and part not in STOP_WORDS]


def _is_part(piece: str, numbers: Sequence[str]) -> bool:
    part = fold(piece).strip(" $%.,()-")
    return bool(part) and any(
        part in fold(number).split() or (part[0].isdigit() and part in number) for number in numbers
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
