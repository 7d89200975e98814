"""Builds a whole-word tokenizer from a corpus.

Normalisation and word splitting are part of the tokenizer, so its `tokenizer.json` alone turns raw text into
ids.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from kh_jax.errors import UserError

logger = logging.getLogger(__name__)

UNKNOWN, START, END = "<unk>", "<s>", "</s>"
RESERVED = (UNKNOWN, START, END)

_LETTER = r"[\p{L}\p{M}\p{N}#]"
_CLITIC = rf"'(?:s|re|ve|ll|d|m)(?!{_LETTER})"
# "<" is never part of a longer word, so no text can spell a reserved token.
_WORD = "|".join(
    [
        rf"(?:\p{{L}}\.){{2,}}(?:-{_LETTER}+)*",  # u.s., u.s.-led
        rf"(?<={_LETTER}|\.){_CLITIC}",  # 's
        # ##-yard, at&t, o'neill, don't; and #.#, #,###, ##:##, #/#
        rf"{_LETTER}+(?:(?:[-&]|(?!{_CLITIC})'|(?<=[\d#])[.,:/](?=[\d#])){_LETTER}+)*",
        r"--+|\.\.+|\S",
    ]
)


def _pipeline(vocabulary: dict[str, int], mask_digits: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    steps = [
        normalizers.NFC(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex("[‘’]"), "'"),
        normalizers.Replace(Regex("[“”]|``|''"), '"'),
    ]
    if mask_digits:
        steps.append(normalizers.Replace(Regex(r"\d"), "#"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), behavior="removed", invert=True)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END}", pair=f"$A {END} $B:1 {END}:1", special_tokens=[(END, RESERVED.index(END))]
    )
    return tokenizer


def _count_words(texts: Iterable[str], tokenizer: Tokenizer) -> Counter[str]:
    # No word contains a space, so the pipeline needs to process each distinct space-separated run only once.
    runs = Counter(itertools.chain.from_iterable(text.split(" ") for text in texts))
    counts: Counter[str] = Counter()
    for run, count in runs.items():
        for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(run)):
            counts[word] += count
    return counts


def build_word_tokenizer(texts: Iterable[str], size: int, mask_digits: bool) -> Tokenizer:
    """A tokenizer of at most `size` ids: `RESERVED`, then the commonest words, with ties in sorted order."""
    if size <= len(RESERVED):
        raise UserError(f"A word vocabulary of size {size} has no room for words. Use at least 4.")
    counts = _count_words(texts, _pipeline({UNKNOWN: 0}, mask_digits))
    if not counts:
        raise UserError("There are no words to build a vocabulary from. Check the corpus's train split.")
    kept = sorted(counts, key=lambda word: (-counts[word], word))[: size - len(RESERVED)]
    covered = sum(counts[word] for word in kept) / counts.total()
    logger.info("Kept %d of %d distinct words: %.1f%% of the text.", len(kept), len(counts), 100 * covered)
    return _pipeline({word: index for index, word in enumerate([*RESERVED, *kept])}, mask_digits)
