"""Runs six extractive summarisers with the sumy library, as a reference for the faster ones in native.py."""

import warnings
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kh_jax.errors import UserError
from kh_jax.extractive.document import terms
from kh_jax.extractive.ties import best_first
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import stop_words

try:
    from sumy.models.dom import ObjectDocumentModel, Paragraph, Sentence
    from sumy.summarizers.kl import KLSummarizer
    from sumy.summarizers.lex_rank import LexRankSummarizer
    from sumy.summarizers.lsa import LsaSummarizer
    from sumy.summarizers.luhn import LuhnSummarizer
    from sumy.summarizers.sum_basic import SumBasicSummarizer
    from sumy.summarizers.text_rank import TextRankSummarizer
except ImportError as error:
    raise UserError(f"The sumy back end needs sumy ({error}). Run: pip install sumy") from error

_SUMMARIZERS = (
    LuhnSummarizer,
    LsaSummarizer,
    LexRankSummarizer,
    TextRankSummarizer,
    SumBasicSummarizer,
    KLSummarizer,
)


def rankings(sentences: Sequence[str], language: str = ENGLISH) -> list[Iterable[int]]:
    """Returns a ranking of the sentences for each of `methods.METHODS` except Lead.

    Ties go to the earlier sentence. sumy's own order is not kept, since in LSA it depends on Python's hash
    seed.
    """
    return [best_first(scores) for scores in ratings(sentences, language=language)]


def ratings(
    sentences: Sequence[str], summarizers: Sequence[type] = _SUMMARIZERS, language: str = ENGLISH
) -> list[np.ndarray]:
    """Returns each summariser's ratings, [sentence], with 0 where sumy gives no rating or NaN."""
    # The document is built directly, because sumy's English tokeniser needs a download, and its parser drops
    # lines in capitals.
    tokenizer = SimpleNamespace(to_words=lambda sentence: terms(sentence, language))
    document = ObjectDocumentModel([Paragraph(Sentence(text, tokenizer) for text in sentences)])
    return [_rate(summarizer(), document, language) for summarizer in summarizers]


def _rate(summarizer: Any, document: Any, language: str) -> np.ndarray:
    scores = np.zeros(len(document.sentences))

    def record(rated: Iterable[Any]) -> list[Any]:
        for sentence in rated:
            scores[sentence.order] = sentence.rating
        return []

    summarizer.stop_words = stop_words(language)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # LSA warns of few words, and LexRank divides 0 by 0
        summarizer(document, record)  # Given a function instead of a count, sumy passes it every rating.
    return np.nan_to_num(scores)
