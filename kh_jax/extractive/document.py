"""An article tokenised once, as the arrays that all the summarisers read."""

from collections.abc import Sequence

import numpy as np

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import lower, stop_words, words

# Up to this size, a dense matrix product is faster than setting up a sparse one.
_MAX_DENSE_CELLS = 50_000


def terms(sentence: str, language: str = ENGLISH) -> list[str]:
    """Returns the sentence's words in lower case, including stop words. As in sumy, numbers are left out."""
    return [word for word in words(lower(sentence, language).replace("’", "'")) if word[0].isalpha()]


class Document:
    """An article as a sparse sentence-by-term count matrix.

    A term is a distinct content word, and a token is one occurrence of a term. An entry is a non-zero cell of
    the matrix.

    Attributes:
        size: the number of sentences.
        lengths, content_lengths: [sentence] the number of words, with and without stop words.
        frequency: [term] the number of occurrences in the whole article.
        token_sentence, token_term, token_position: [token], in reading order. Positions count stop words too.
        entry_sentence, entry_term, entry_count: [entry] the row, column and value, ordered by sentence.
    """

    def __init__(self, sentences: Sequence[str], language: str = ENGLISH) -> None:
        stop_list = stop_words(language)
        tokenised = [terms(sentence, language) for sentence in sentences]
        term_ids: dict[str, int] = {}
        word_ids = np.array(
            [
                -1 if word in stop_list else term_ids.setdefault(word, len(term_ids))
                for sentence in tokenised
                for word in sentence
            ],
            dtype=np.int64,
        )
        self.size = len(sentences)
        self.lengths = np.array([len(sentence) for sentence in tokenised], dtype=np.int64)
        self.token_position = np.flatnonzero(word_ids >= 0)
        self.token_term = word_ids[self.token_position]
        self.token_sentence = np.repeat(np.arange(self.size), self.lengths)[self.token_position]
        self.content_lengths = np.bincount(self.token_sentence, minlength=self.size)
        self.frequency = np.bincount(self.token_term)

        width = max(len(term_ids), 1)
        cells, self.entry_count = np.unique(self.token_sentence * width + self.token_term, return_counts=True)
        self.entry_sentence, self.entry_term = np.divmod(cells, width)
        self._first_entry = np.searchsorted(self.entry_sentence, np.arange(self.size + 1))

    def entries(self, sentence: int) -> slice:
        return slice(self._first_entry[sentence], self._first_entry[sentence + 1])

    def sum_by_sentence(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` [entry] within each sentence, and returns [sentence]."""
        return np.bincount(self.entry_sentence, weights=values, minlength=self.size)

    def dot_products(self, values: np.ndarray) -> np.ndarray:
        """Returns the rows' dot products, [sentence, sentence], of the matrix whose entries are `values`."""
        shape = (self.size, len(self.frequency))
        if shape[0] * shape[1] <= _MAX_DENSE_CELLS:
            dense = np.zeros(shape)
            dense[self.entry_sentence, self.entry_term] = values
            return dense @ dense.T

        from scipy import sparse  # slow to import, and most articles do without it

        table = sparse.csr_array((values.astype(np.float64), self.entry_term, self._first_entry), shape=shape)
        return (table @ table.T).toarray()
