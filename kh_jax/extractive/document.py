"""An article tokenised once, as the arrays that all the summarisers read."""

from collections.abc import Sequence

import numpy as np

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import lower, stop_words, words

# Up to here a dense table is quicker than setting up a sparse one.
_MAX_DENSE_CELLS = 50_000


def terms(sentence: str, language: str = ENGLISH) -> list[str]:
    """The sentence's words in lower case. Figures are left out, as sumy's own tokeniser leaves them out."""
    return [word for word in words(lower(sentence, language).replace("’", "'")) if word[0].isalpha()]


class Document:
    """A token is one use of a content word. An entry is a cell of the sentence-by-term table that is not 0.

    Attributes:
        size: the number of sentences.
        lengths, content_lengths: [sentence] words, with and without the stop words.
        frequency: [term] uses in the whole article.
        token_sentence, token_term, token_position: [token], in reading order. Positions count stop words.
        entry_sentence, entry_term, entry_count: [entry], ordered by sentence.
    """

    def __init__(self, sentences: Sequence[str], language: str = ENGLISH) -> None:
        stopped = stop_words(language)
        tokenised = [terms(sentence, language) for sentence in sentences]
        numbers: dict[str, int] = {}
        every_word = np.array(
            [
                -1 if word in stopped else numbers.setdefault(word, len(numbers))
                for sentence in tokenised
                for word in sentence
            ],
            dtype=np.int64,
        )
        self.size = len(sentences)
        self.lengths = np.array([len(sentence) for sentence in tokenised], dtype=np.int64)
        self.token_position = np.flatnonzero(every_word >= 0)
        self.token_term = every_word[self.token_position]
        self.token_sentence = np.repeat(np.arange(self.size), self.lengths)[self.token_position]
        self.content_lengths = np.bincount(self.token_sentence, minlength=self.size)
        self.frequency = np.bincount(self.token_term)

        width = max(len(numbers), 1)
        cells, self.entry_count = np.unique(self.token_sentence * width + self.token_term, return_counts=True)
        self.entry_sentence, self.entry_term = np.divmod(cells, width)
        self._first_entry = np.searchsorted(self.entry_sentence, np.arange(self.size + 1))

    def entries(self, sentence: int) -> slice:
        return slice(self._first_entry[sentence], self._first_entry[sentence + 1])

    def sum_by_sentence(self, values: np.ndarray) -> np.ndarray:
        """[entry] -> [sentence]."""
        return np.bincount(self.entry_sentence, weights=values, minlength=self.size)

    def dot_products(self, values: np.ndarray) -> np.ndarray:
        """[entry] -> [sentence, sentence]: the products of the rows of the table that holds `values`."""
        shape = (self.size, len(self.frequency))
        if shape[0] * shape[1] <= _MAX_DENSE_CELLS:
            dense = np.zeros(shape)
            dense[self.entry_sentence, self.entry_term] = values
            return dense @ dense.T

        from scipy import sparse  # slow to import, and most articles do without it

        table = sparse.csr_array((values.astype(np.float64), self.entry_term, self._first_entry), shape=shape)
        return (table @ table.T).toarray()
