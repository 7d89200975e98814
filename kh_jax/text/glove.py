"""Loads word vectors from a GloVe text file. Each line has a word and its numbers, separated by spaces."""

import gzip
import itertools
from collections.abc import Iterator

import numpy as np

from kh_jax import storage
from kh_jax.errors import UserError


def _lines(path: storage.PathLike) -> Iterator[tuple[int, bytes]]:
    """Yields numbered lines, skipping blank ones and a word2vec header.

    They stay bytes, because a word may contain Unicode white space.
    """
    try:
        with storage.path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if str(path).endswith(".gz") else file  # type: ignore[arg-type]
            for number, raw in enumerate(stream, 1):
                line = raw.rstrip(b" \r\n").removeprefix(b"\xef\xbb\xbf")
                is_header = number == 1 and line.count(b" ") == 1 and line.replace(b" ", b"").isdigit()
                if line and not is_header:
                    yield number, line
    except (OSError, EOFError) as error:
        raise UserError(
            f"Cannot read the GloVe file {path} ({error}). Check the path and the file."
        ) from None


def _vector(fields: list[bytes], width: int) -> np.ndarray | None:
    try:
        vector = np.array([float(field) for field in fields], np.float32)
    except ValueError:
        return None
    return vector if len(vector) == width and np.isfinite(vector).all() else None


def check_glove(path: storage.PathLike, width: int) -> None:
    """Raises `UserError` unless the file's vectors have `width` numbers.

    It checks only the first line, because later words may themselves contain spaces.
    """
    for _, line in itertools.islice(_lines(path), 1):
        if line.count(b" ") != width:
            raise UserError(
                f"{path} has {line.count(b' ')} numbers a word, but the model's embeddings are {width} wide. "
                "Use a GloVe text file of that width, or change the model's embedding width."
            )


def load_glove(
    path: storage.PathLike, vocabulary: dict[str, int], width: int, seed: int
) -> tuple[np.ndarray, float]:
    """Returns a float32 embedding table [vocabulary, width], and the share of the words that the file has.

    Missing words get uniform random values, with the same variance as the loaded vectors. If the file has a
    word twice, its first line is used.
    """
    check_glove(path, width)
    ids_by_word = {word.encode(): index for word, index in vocabulary.items()}
    vectors_by_id: dict[int, np.ndarray] = {}
    for number, line in _lines(path):
        word, *fields = line.rsplit(b" ", width)
        if len(fields) < width or word in ids_by_word:
            vector = _vector(fields, width)
            if vector is None:
                raise UserError(f"Line {number} of {path} is not a word and {width} numbers. Fetch it again.")
            vectors_by_id.setdefault(ids_by_word[word], vector)
    if not vectors_by_id:
        raise UserError(f"{path} holds none of the vocabulary's words. Use a lower-case GloVe text file.")

    vectors = np.stack(list(vectors_by_id.values()))
    limit = np.sqrt(3) * vectors.std()
    table = np.random.default_rng(seed).uniform(-limit, limit, (max(vocabulary.values()) + 1, width))
    table[list(vectors_by_id)] = vectors
    return table.astype(np.float32), len(vectors_by_id) / len(vocabulary)
