"""One article, with whatever is known about it."""

from dataclasses import dataclass

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Record:
    """`references` are headlines besides `headline`. `keyphrases` stand best first. `extracts` follow the
    order of `kh_jax.extractive.methods.METHODS`."""

    id: str
    article: str
    headline: str = ""
    references: tuple[str, ...] = ()
    keyphrases: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()
    extracts: tuple[str, ...] = ()
