"""One article, with whatever is known about it."""

from dataclasses import dataclass, field

SPLITS = ("train", "validation", "test")
# The names in `Record.columns` of an example's weight, and of the worse headline of a preference pair.
WEIGHT, REJECTED = "weight", "rejected"


@dataclass(frozen=True)
class Record:
    """`references` are headlines besides `headline`. `keyphrases` stand best first. `extracts` follow the
    order of `kh_jax.extractive.methods.METHODS`. `date` is spelled as in the file. `columns` holds further
    features by name, with numbers as text."""

    id: str
    article: str
    headline: str = ""
    references: tuple[str, ...] = ()
    keyphrases: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()
    extracts: tuple[str, ...] = ()
    date: str = ""
    columns: dict[str, str] = field(default_factory=dict, hash=False)
