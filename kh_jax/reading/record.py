"""The clean form of one example, which readers produce and a corpus stores."""

from dataclasses import dataclass, field

SPLITS = ("train", "validation", "test")
# The names in `Record.columns` of an example's weight, and of the worse headline of a preference pair.
WEIGHT, REJECTED = "weight", "rejected"


@dataclass(frozen=True)
class Record:
    """One article, with whatever is known about it.

    Attributes:
        references: further reference headlines besides `headline`.
        keyphrases: the phrases that a headline should be about, best first.
        queries: the search queries that led to the article.
        extracts: one extractive summary for each of `kh_jax.extractive.methods.METHODS`, in that order.
        date: the date as the file wrote it.
        columns: further features by name. Numbers are stored as text.
    """

    id: str
    article: str
    headline: str = ""
    references: tuple[str, ...] = ()
    keyphrases: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()
    extracts: tuple[str, ...] = ()
    date: str = ""
    columns: dict[str, str] = field(default_factory=dict, hash=False)
