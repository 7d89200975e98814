"""The settings of a search."""

from dataclasses import dataclass
from typing import Literal

from kh_jax.errors import UserError, require_between

ENGLISH_CHECKER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
# The checkers that read only English, each with the threshold that benchmarks/checker_agreement.py gave it.
ENGLISH_CHECKERS = {ENGLISH_CHECKER: 0.2, "cross-encoder/nli-MiniLM2-L6-H768": 0.02}


@dataclass(frozen=True)
class Decoding:
    """A run's defaults for `generate` and `evaluate`.

    `beam` is widened to K, and to 3 for a required keyphrase. Scores are divided by ((5 + tokens) / 6) to
    the power `length_penalty`. A search goes on while a beam could win at any length, or with `stop_early`
    at its present one. `max_tokens` is raised as needed for a word limit. `no_repeat_ngram` counts tokens,
    and 0 turns it off. `diversity` is the sibling penalty of Li et al. (2016), which `carry_diversity`
    keeps in the score. `top_p` turns search into nucleus sampling, the best of `beam` samples.

    `polish` turns found keyphrases into whole names and noun phrases. It writes a content word twice only
    if the article repeats it, and returns no headline that leaves a quotation open, ends in mid-air, is
    cut off by `max_tokens` or is the start of another. `lead_bias` makes TF-IDF favour early phrases. With
    `tag_whole_article`, a tagger reads all of a long article, in windows. `free_first` gives the first
    headline no keyphrase. `refill_digits` takes a word model's masked numbers from the article.
    `banned_words` are banned with their regular inflections.

    With `check`, the entailment model `checker` scores the candidates, and the best of those that have
    `min_support` are returned. That defaults to the threshold measured for the checker, or else to 0.2.
    With `free_candidates`, headlines written for no keyphrase compete with those for found keyphrases.
    `check_quotations` passes over a headline whose quoted words the article does not quote."""

    beam: int = 4
    length_penalty: float = 1.0
    stop_early: bool = False
    max_tokens: int = 32
    min_words: int = 1
    max_words: int | None = None
    max_characters: int | None = None
    no_repeat_ngram: int = 3
    require_keyphrase: bool = False
    polish: bool = False
    allow_new_numbers: bool = False
    refill_digits: bool = True
    diversity: float = 0.0
    carry_diversity: bool = True
    top_p: float | None = None
    seed: int = 0
    lead_bias: float = 0.0
    tag_whole_article: bool = False
    free_first: bool = False
    free_candidates: bool = False
    check: bool = False
    checker: str = ENGLISH_CHECKER
    min_support: float | None = None
    check_quotations: bool = False
    case: Literal["as_written", "sentence", "title"] = "as_written"
    banned_words: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_between(self, "beam", 1, 128)
        require_between(self, "max_tokens", 2, 512)
        require_between(self, "length_penalty", 0, 10)
        require_between(self, "min_words no_repeat_ngram diversity lead_bias", 0)
        require_between(self, "seed", 0, 2**32 - 1)
        require_between(self, "max_words max_characters", 1, 10_000)
        require_between(self, "top_p", 1e-6, 1)
        require_between(self, "min_support", 0, 1)
        if not all(any(map(str.isalnum, word)) for word in self.banned_words):
            raise UserError("Each of Decoding.banned_words needs a letter or a digit.")
        if self.min_words > (self.max_words or self.min_words):
            raise UserError(
                f"The minimum of {self.min_words} words is above the maximum of {self.max_words}."
            )
        if self.min_words >= self.max_tokens:
            raise UserError(f"{self.min_words} words do not fit in Decoding.max_tokens = {self.max_tokens}.")
        if 2 * self.min_words - 1 > (self.max_characters or 2 * self.min_words):
            raise UserError(f"{self.min_words} words do not fit in {self.max_characters} characters.")

    @property
    def threshold(self) -> float:
        """The least support with which a headline passes."""
        if self.min_support is not None:
            return self.min_support
        return ENGLISH_CHECKERS.get(self.checker, ENGLISH_CHECKERS[ENGLISH_CHECKER])
