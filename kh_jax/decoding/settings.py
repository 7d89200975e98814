"""The gin section `Decoding`."""

from dataclasses import dataclass
from typing import Literal

from kh_jax.errors import UserError, require_between

ENGLISH_CHECKER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
# The English-only checkers, each with the threshold that benchmarks/checker_agreement.py measured for it.
ENGLISH_CHECKERS = {ENGLISH_CHECKER: 0.2, "cross-encoder/nli-MiniLM2-L6-H768": 0.02}


@dataclass(frozen=True)
class Decoding:
    """How headlines are searched for, filtered and ranked.

    These are a run's defaults for `generate` and `evaluate`.
    """

    #: The number of beams for each keyphrase. It is raised as needed to yield the requested number of
    #: headlines, and to at least 3 with `require_keyphrase`.
    beam: int = 4
    #: A headline's score is its log probability divided by ((5 + tokens) / 6) to this power. Higher values
    #: favour longer headlines, and 0 turns the penalty off.
    length_penalty: float = 1.0
    #: Stop the search once no live beam could win at its present length. If False, it continues while a beam
    #: could win at any length.
    stop_early: bool = False
    #: The maximum number of tokens in a headline, including the end token. It is raised as needed when a word
    #: limit is passed on the command line or from Python.
    max_tokens: int = 32
    #: The minimum number of words in a headline. It is lowered as needed when a word or character limit is
    #: passed on the command line or from Python.
    min_words: int = 1
    #: The maximum number of words in a headline. None means no limit.
    max_words: int | None = None
    #: The maximum number of characters in a headline. The search stays within this limit, so no headline is
    #: truncated. None means no limit.
    max_characters: int | None = None
    #: No sequence of this many tokens may occur twice in a headline. 0 allows any repeat.
    no_repeat_ngram: int = 3
    #: Constrain the search so that every headline contains its keyphrase.
    require_keyphrase: bool = False
    #: Keep headlines well-formed. Keyphrases that the user did not give are completed to whole names and
    #: noun phrases. A content word is repeated only if the article repeats it, or if the search finds too few
    #: headlines otherwise. No headline leaves a quotation open, ends in mid-phrase, is cut off by
    #: `max_tokens` or is a prefix of another.
    polish: bool = False
    #: Allow numbers that the article lacks. They are then listed in the headline's `unsupported`.
    allow_new_numbers: bool = False
    #: For a word-level model that writes digits as #, replace them with numbers from the article.
    refill_digits: bool = True
    #: The weight of the sibling-rank penalty of diverse beam search (Li et al., 2016). 0 turns it off.
    diversity: float = 0.0
    #: Keep the `diversity` penalty in a beam's score. If False, it only affects which beams survive each
    #: step.
    carry_diversity: bool = True
    #: Use nucleus sampling with this probability mass, and keep the best of `beam` samples. None uses beam
    #: search.
    top_p: float | None = None
    #: The random seed for sampling with `top_p`.
    seed: int = 0
    #: How strongly TF-IDF favours keyphrases near the start of the article. A phrase's score is divided by (1
    #: + preceding words / 10) to this power, so 0 ignores its position.
    lead_bias: float = 0.0
    #: Let a keyphrase tagger read all of a long article, in windows. If False, it reads only the first
    #: `Features.source_length` tokens.
    tag_whole_article: bool = False
    #: Write the first headline without a keyphrase, unless the user gives keyphrases.
    free_first: bool = False
    #: With `check`, let headlines written without a keyphrase compete with those for keyphrases that the
    #: user did not give.
    free_candidates: bool = False
    #: Score the candidates with the entailment model `checker`, and return the best of those that reach
    #: `min_support`.
    check: bool = False
    #: The entailment model for `check`, as a folder or a name on the Hugging Face Hub. It must be a
    #: DeBERTa-v3, RoBERTa or XLM-R with the label "entailment".
    checker: str = ENGLISH_CHECKER
    #: With `check`, the minimum support of a headline: a score from 0 to 1 for how well the article entails
    #: it. 0 lets all pass. None uses the threshold that was measured for `checker`, or 0.2 if there is none.
    min_support: float | None = None
    #: Reject a headline that quotes words which the article does not quote.
    check_quotations: bool = False
    #: The capitalisation of headlines: "sentence" case, "title" case, or "as_written" by the model.
    case: Literal["as_written", "sentence", "title"] = "as_written"
    #: Words or phrases that no headline may contain. Their regular inflections are banned too.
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
        """The minimum support with which a headline passes the entailment check."""
        if self.min_support is not None:
            return self.min_support
        return ENGLISH_CHECKERS.get(self.checker, ENGLISH_CHECKERS[ENGLISH_CHECKER])
