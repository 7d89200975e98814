"""`Headline`, and the rules that a headline's decoded text must obey.

Beam search enforces the rules on tokens, which only approximates them. The rules are applied again here,
to the text. A `Job` is the search for one article's headlines.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kh_jax.decoding.settings import Decoding
from kh_jax.inference.searcher import Hypothesis, Job, Searcher
from kh_jax.metrics.faithfulness import (
    content_stems,
    unsupported_names,
    unsupported_numbers,
    unsupported_quotations,
)
from kh_jax.metrics.form import CUT_OFF_END, OPEN_QUOTATION, form_flaws, inflected_occurrences
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import contains_phrase, fold, words

_QUOTATION_MARKS = frozenset("\"'“”„‘’‚«»‹›")


@dataclass(frozen=True)
class Headline:
    """A headline with its scores. `str(headline)` gives its text.

    Attributes:
        text: the headline.
        keyphrase: the keyphrase that it was written for, or None if it had none.
        score: its log probability, divided by the length penalty.
        unsupported: the numbers, names and quotations in `text` that the article lacks, and also a keyphrase
            of yours that the article lacks.
        support: the probability that `evidence` entails the headline, times the square of the share of the
            headline's content words that occur in the article. It is None unless the entailment check
            (`Decoding.check`) is on.
        evidence: the sentences of the article that the entailment model read. It is None whenever
            `support` is.
        faults: the limits and rules that the headline breaks. It is filled in only for your own headlines,
            when `kh-jax check` or `Headliner.check` scores them.
    """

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


def folded_words(text: str) -> tuple[str, ...]:
    """Returns the case-folded words, by which headlines are compared regardless of case and punctuation."""
    return tuple(words(fold(text)))


def is_prefix(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Returns whether either sequence of words is a prefix of the other, or equal to it."""
    return one[: len(other)] == other[: len(one)]


def as_headlines(hypotheses: Iterable[Hypothesis], phrase: str | None) -> list[Headline]:
    return [Headline(text, phrase, score, _tokens=tokens) for text, score, tokens in hypotheses]


def passes_rules(headline: Headline, job: Job, searcher: Searcher, decoding: Decoding) -> bool:
    """Returns whether a generated headline obeys the decoding rules.

    `Decoding.polish` asks for well-formed headlines, so it also rejects those that are unfinished.

    If the headline has a banned word, a number that the article lacks or an invented quotation, the tokens
    that spell these are added to `job.banned`, so that the job's next search avoids them.
    """
    text, phrase, tokens = headline.text, headline.keyphrase, headline._tokens
    language = searcher.runner.features.language
    # Outside English, CUT_OFF_END means only that the last word is a stop word. A good headline may end in
    # one ("lehnt Haushalt ab"), so it is ranked lower but not rejected.
    rejected_flaws = {OPEN_QUOTATION, CUT_OFF_END} if language == ENGLISH else {OPEN_QUOTATION}
    is_malformed = (decoding.polish or decoding.check) and rejected_flaws.intersection(
        form_flaws(text, job.article, language)
    )
    # A headline that reaches the token limit was forced to end, in mid-sentence or in mid-word.
    hit_token_limit = decoding.polish and len(tokens) >= decoding.max_tokens
    # U+FFFD replaces bytes that are not valid UTF-8.
    if (
        is_malformed
        or hit_token_limit
        or "\ufffd" in text
        or _broken_limits(text, phrase, decoding, language)
    ):
        return False
    forbidden = [
        form for word in decoding.banned_words for form in inflected_occurrences(text, word, language)
    ]
    forbidden += (
        [] if decoding.allow_new_numbers else unsupported_numbers(text, _supporting_text(job, phrase))
    )
    if forbidden:
        job.banned |= {id_ for id_ in tokens if _is_piece_of(searcher.tokenizer.piece(id_), forbidden)}
        return False
    if decoding.check_quotations and unsupported_quotations(text, job.article):
        marks = _QUOTATION_MARKS.difference(*filter(None, job.phrases))
        job.banned |= {id_ for id_ in tokens if not marks.isdisjoint(searcher.tokenizer.piece(id_))}
        return False
    return True


def flag_unsupported(headline: Headline, job: Job, language: str) -> Headline:
    """Returns the headline with its field `unsupported` filled in."""
    return replace(headline, unsupported=find_unsupported(headline.text, headline.keyphrase, job, language))


def _supporting_text(job: Job, phrase: str | None) -> str:
    """Returns the text from which a headline may take names and numbers: the article and the keyphrase.

    A user's keyphrase that the article lacks is flagged as a whole, and not word by word.
    """
    return f"{job.article}\n\n{phrase or ''}"


def find_unsupported(text: str, phrase: str | None, job: Job, language: str) -> tuple[str, ...]:
    """Returns the numbers, names, quotations and user's keyphrase that the article lacks."""
    source = _supporting_text(job, phrase)
    return (
        *unsupported_numbers(text, source),
        *unsupported_names(text, source),
        *(f'"{quoted}"' for quoted in unsupported_quotations(text, job.article)),
        *(
            [phrase]
            if phrase and job.phrases_from_user and _lacks_phrase(job.article, phrase, language)
            else []
        ),
    )


def find_faults(
    text: str, phrase: str | None, article: str, decoding: Decoding, language: str
) -> tuple[str, ...]:
    """Returns a description of each limit and rule that a user's headline breaks."""
    return (
        *_broken_limits(text, phrase, decoding, language),
        *(
            f"the banned word {word!r}"
            for word in decoding.banned_words
            if inflected_occurrences(text, word, language)
        ),
        *form_flaws(text, article, language),
    )


def _lacks_phrase(article: str, phrase: str, language: str) -> bool:
    """Returns whether the article lacks the phrase, even with its words apart or in other inflections."""
    return not contains_phrase(article, phrase, language) and bool(
        content_stems(phrase, language) - content_stems(article, language)
        or unsupported_numbers(phrase, article)
    )


def _is_piece_of(piece: str, phrases: list[str]) -> bool:
    """Returns whether a token's text is a word of one of the phrases, or a part of a number in one."""
    part = fold(piece).strip(" $%.,()-")
    return bool(part) and any(
        part in fold(phrase).split() or (part[0].isdigit() and part in phrase) for phrase in phrases
    )


def _broken_limits(text: str, phrase: str | None, decoding: Decoding, language: str) -> list[str]:
    count = len(words(text))
    # Some corpora mask each digit as "#". The search counted a number such as "##" as a word, but `words`
    # does not.
    masked = "#" in text
    broken = {
        f"fewer than {decoding.min_words} words": not masked and count < decoding.min_words,
        f"more than {decoding.max_words} words": count > (decoding.max_words or count),
        f"more than {decoding.max_characters} characters": len(text) > (decoding.max_characters or len(text)),
        "lacks its keyphrase": phrase
        and decoding.require_keyphrase
        and not contains_phrase(text, phrase, language),
    }
    return [name for name, is_broken in broken.items() if is_broken]
