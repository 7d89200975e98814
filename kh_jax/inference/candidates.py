"""From the search's hypotheses to headlines that keep every rule, as it reads in the finished text."""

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
from kh_jax.metrics.form import MID_AIR, OPEN_QUOTATION, blemishes, forms_in
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import contains_phrase, fold, words

_QUOTATION_MARKS = frozenset("\"'“”„‘’‚«»‹›")


@dataclass(frozen=True)
class Headline:
    """`score` is the log probability over the length penalty. `unsupported` lists the numbers, names and
    quotations in `text` that the article lacks, and a keyphrase of the user's that it lacks. Where headlines
    are checked, `support` is the probability that the article's sentences in `evidence` entail this one,
    times the square of the share of its content words that the article has.
    `faults` says which limits and rules a headline of the user's own breaks."""

    text: str
    keyphrase: str | None
    score: float
    unsupported: tuple[str, ...] = ()
    _tokens: tuple[int, ...] = field(default=(), repr=False, compare=False)
    support: float | None = None
    evidence: str | None = None
    faults: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.text


def identity(text: str) -> tuple[str, ...]:
    return tuple(words(fold(text)))


def is_prefix(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether either of two `identity`s begins the other."""
    return one[: len(other)] == other[: len(one)]


def candidates(
    offers: Iterable[Hypothesis], phrase: str | None, job: Job, searcher: Searcher, decoding: Decoding
) -> Iterator[Headline]:
    """The tokens that put a hypothesis at fault are banned from the job's next search."""
    language = searcher.runner.features.language
    # Outside English, a stop word may end a good headline ("lehnt Haushalt ab"), and only lowers its rank.
    fatal = {OPEN_QUOTATION, MID_AIR} if language == ENGLISH else {OPEN_QUOTATION}
    for text, score, tokens in offers:
        # U+FFFD stands for bytes that make no character.
        if "\ufffd" in text or _broken_limits(text, phrase, decoding, language):
            continue
        if (decoding.polish or decoding.check) and fatal.intersection(blemishes(text, job.article, language)):
            continue
        # The limit on tokens forces an end, which falls in mid-sentence or in mid-word.
        if decoding.polish and len(tokens) >= decoding.max_tokens:
            continue
        barred = [form for word in decoding.banned_words for form in forms_in(text, word, language)]
        barred += [] if decoding.allow_new_numbers else unsupported_numbers(text, _known(job, phrase))
        if barred:
            job.banned |= {id_ for id_ in tokens if _is_part(searcher.tokenizer.piece(id_), barred)}
        elif decoding.check_quotations and unsupported_quotations(text, job.article):
            marks = _QUOTATION_MARKS.difference(*filter(None, job.phrases))
            job.banned |= {id_ for id_ in tokens if not marks.isdisjoint(searcher.tokenizer.piece(id_))}
        else:
            yield Headline(text, phrase, score, unsupported(text, phrase, job, language), tokens)


def _known(job: Job, phrase: str | None) -> str:
    """What the user asks for may be written, and is flagged as a whole."""
    return f"{job.article}\n\n{phrase or ''}"


def unsupported(text: str, phrase: str | None, job: Job, language: str) -> tuple[str, ...]:
    known = _known(job, phrase)
    return (
        *unsupported_numbers(text, known),
        *unsupported_names(text, known),
        *(f'"{quoted}"' for quoted in unsupported_quotations(text, job.article)),
        *([phrase] if phrase and job.given and lacks_phrase(job.article, phrase, language) else []),
    )


def faults(text: str, phrase: str | None, article: str, decoding: Decoding, language: str) -> tuple[str, ...]:
    return (
        *_broken_limits(text, phrase, decoding, language),
        *(f"the banned word {word!r}" for word in decoding.banned_words if forms_in(text, word, language)),
        *blemishes(text, article, language),
    )


def lacks_phrase(article: str, phrase: str, language: str) -> bool:
    """Its words may stand apart in the article, or in other forms."""
    return not contains_phrase(article, phrase, language) and bool(
        content_stems(phrase, language) - content_stems(article, language)
        or unsupported_numbers(phrase, article)
    )


def _is_part(piece: str, faults: list[str]) -> bool:
    part = fold(piece).strip(" $%.,()-")
    return bool(part) and any(
        part in fold(fault).split() or (part[0].isdigit() and part in fault) for fault in faults
    )


def _broken_limits(text: str, phrase: str | None, decoding: Decoding, language: str) -> list[str]:
    count = len(words(text))
    masked = "#" in text  # Digits that were not refilled are no words to `words`, and were to the search.
    broken = {
        f"fewer than {decoding.min_words} words": not masked and count < decoding.min_words,
        f"more than {decoding.max_words} words": count > (decoding.max_words or count),
        f"more than {decoding.max_characters} characters": len(text) > (decoding.max_characters or len(text)),
        "lacks its keyphrase": phrase
        and decoding.require_keyphrase
        and not contains_phrase(text, phrase, language),
    }
    return [name for name, is_broken in broken.items() if is_broken]
