"""Six extractive summarisers in NumPy, with the formulas of sumy 0.13.

Each takes a `Document`, and gives its sentence indices, best first. A `Document` is a sparse
sentence-by-term count matrix, whose non-zero cells are called entries.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kh_jax.extractive.document import Document
from kh_jax.extractive.ties import best_first, first_best
from kh_jax.text.languages import ENGLISH

_LUHN_GAP = 4
_LSA_SMOOTHING = 0.4
_LEXRANK_THRESHOLD = 0.1
_LEXRANK_TOLERANCE = 0.1
_TEXTRANK_DAMPING = 0.85
_TEXTRANK_TOLERANCE = 1e-4


def rankings(sentences: Sequence[str], language: str = ENGLISH) -> list[Iterable[int]]:
    """Returns a ranking of the sentences for each of `methods.METHODS` except Lead."""
    document = Document(sentences, language)
    methods = (luhn, lsa, lexrank, textrank, sumbasic, klsum)
    if not len(document.frequency):
        return [range(document.size)] * len(methods)
    return [method(document) for method in methods]


def luhn(document: Document) -> Iterable[int]:
    """Rates a sentence by its densest run of words that the article repeats."""
    repeated = document.frequency[document.token_term] > 1
    position, sentence = document.token_position[repeated], document.token_sentence[repeated]
    scores = np.zeros(document.size)
    if len(position):
        breaks = np.flatnonzero((np.diff(position) > _LUHN_GAP) | (np.diff(sentence) > 0))
        first, last = np.append(0, breaks + 1), np.append(breaks, len(position) - 1)
        hits = last - first + 1
        density = hits**2 / (position[last] - position[first] + 1)
        np.maximum.at(scores, sentence[first], np.where(hits > 1, density, 0))
    return best_first(scores)


def lsa(document: Document) -> Iterable[int]:
    """Rates a sentence by the norm of its vector in the latent space.

    sumy keeps every dimension. The SVD is then a rotation, which changes no norm, so it is not computed.
    """
    largest = np.zeros(document.size, dtype=np.int64)
    np.maximum.at(largest, document.entry_sentence, document.entry_count)
    cells = _LSA_SMOOTHING + (1 - _LSA_SMOOTHING) * document.entry_count / largest[document.entry_sentence]
    # Smoothing also gives absent terms a weight, except in a sentence that has no terms at all.
    floor = len(document.frequency) * _LSA_SMOOTHING**2 * (largest > 0)
    return best_first(np.sqrt(floor + document.sum_by_sentence(cells**2 - _LSA_SMOOTHING**2)))


def lexrank(document: Document) -> Iterable[int]:
    """Rates a sentence by its centrality in the graph that links sentences with similar TF-IDF vectors."""
    idf = np.log(document.size / (1 + np.bincount(document.entry_term)))
    weights = document.entry_count * idf[document.entry_term]
    norms = np.sqrt(document.sum_by_sentence(weights**2))
    if not norms.any():  # two sentences with no word in common: every IDF is log(2 / 2)
        return range(document.size)
    links = document.dot_products(weights / np.where(norms > 0, norms, 1)[document.entry_sentence])
    np.greater(links, _LEXRANK_THRESHOLD, out=links)
    links /= np.maximum(links.sum(axis=1, keepdims=True), 1)

    scores = np.full(document.size, 1 / document.size)
    while True:
        previous, scores = scores, scores.dot(links)
        scores /= _norm(scores)
        if _norm(scores - previous) <= _LEXRANK_TOLERANCE:
            return best_first(scores)


def textrank(document: Document) -> Iterable[int]:
    """Rates a sentence by PageRank, with edges weighted by shared words over the log of the lengths."""
    links = document.dot_products(document.entry_count)
    log_lengths = np.log(np.maximum(document.content_lengths, 1))
    divisors = np.add.outer(log_lengths, log_lengths)
    np.divide(links, divisors, out=links, where=divisors > 0)
    links /= links.sum(axis=1, keepdims=True) + 1e-7
    links *= _TEXTRANK_DAMPING
    links += (1 - _TEXTRANK_DAMPING) / document.size

    scores = np.full(document.size, 1 / document.size)
    while True:
        previous, scores = scores, scores.dot(links)
        if _norm(scores - previous) <= _TEXTRANK_TOLERANCE:
            return best_first(scores)


def sumbasic(document: Document) -> Iterator[int]:
    """Takes the sentence whose words are likeliest on average, squares their probabilities, and repeats."""
    probability = document.frequency / len(document.token_term)
    lengths = np.maximum(document.content_lengths, 1)
    taken = np.zeros(document.size, dtype=bool)
    for _ in range(document.size):
        totals = document.sum_by_sentence(probability[document.entry_term] * document.entry_count)
        best = first_best(np.where(taken, -np.inf, totals / lengths))
        yield best
        taken[best] = True
        entries = document.entries(best)
        # A term is squared once for each occurrence. Any probability below 1 reaches 0 before 64 squarings.
        probability[document.entry_term[entries]] **= 2.0 ** np.minimum(document.entry_count[entries], 64)


def klsum(document: Document) -> Iterator[int]:
    """Takes the sentence that leaves the summary least divergent from the article, and repeats.

    The divergence is the sum of p log(p n / c) over the summary's terms, for a term's probability p in the
    article and count c in the summary, and the summary's length n. A candidate changes n and its own terms
    only, so one pass over the entries rates all candidates.
    """
    probability = document.frequency / len(document.token_term)
    p = probability[document.entry_term]
    counts = np.zeros(len(probability))
    length, mass, partial_sum = 0, 0.0, 0.0  # of the summary: n, the sum of p, the sum of p log(p / c)
    taken = np.zeros(document.size, dtype=bool)
    for _ in range(document.size):
        summary_counts = counts[document.entry_term]
        is_new = summary_counts == 0
        masses = mass + document.sum_by_sentence(p * is_new)
        change = p * np.log(np.where(is_new, p, summary_counts) / (summary_counts + document.entry_count))
        partial_sums = partial_sum + document.sum_by_sentence(change)
        divergence = partial_sums + masses * np.log(np.maximum(length + document.content_lengths, 1))
        best = first_best(np.where(taken, -np.inf, -divergence))
        yield best
        taken[best] = True
        entries = document.entries(best)
        counts[document.entry_term[entries]] += document.entry_count[entries]
        # As in sumy, a sentence's stop words count towards n once it has been taken, and not before.
        length, mass, partial_sum = length + document.lengths[best], masses[best], partial_sums[best]


def _norm(vector: np.ndarray) -> float:
    """Returns the L2 norm. On short vectors, `np.linalg.norm` spends most of its time checking arguments."""
    return math.sqrt(vector.dot(vector))
