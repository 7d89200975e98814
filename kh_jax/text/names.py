"""The forms that one English name takes: "Iran" and "Iranian", "UN" and "United Nations"."""

import itertools
import re

from kh_jax.text.words import fold, words

# The ending of a nationality, a plural or a country, after at least three letters: "ian" in "iranian".
_ENDING = re.compile(r"(?<=...)(?:ians?|ans?|ese|ish|is?|ia|ey|[aeoys])$")
# Words that are written in lower case inside a name, as in "Anna van der Berg".
PARTICLES = frozenset("al bin da das de del della der den di dos du el ibn la le ten ter van von".split())  # noqa: SIM905
_LINKING_WORDS = ("of", "and", "for", "the", "on")
# Names for one country that differ by more than an ending. Each maps to the first of its group.
_SAME_COUNTRY = {
    name: group.split()[0]
    for group in [
        "us usa america american americans", "uk britain british briton britons", "france french",
        "netherlands dutch holland", "switzerland swiss", "spain spanish", "poland polish", "ireland irish",
        "greece greek", "denmark danish", "sweden swedish", "norway norwegian", "finland finnish",
        "wales welsh", "scotland scottish", "england english", "portugal portuguese", "belgium belgian",
        "thailand thai", "afghanistan afghan", "philippines filipino", "lebanon lebanese", "morocco moroccan",
    ]
    for name in group.split()
}  # fmt: skip


def name_parts(text: str) -> list[str]:
    """Returns the words as written, split at hyphens and without possessive endings."""
    return [part for word in words(text) for part in re.split(r"['’][sS]$|[-‐‑]", word) if part]


def name_root(name: str) -> str:
    """Returns the stem that a name shares with its plural and its nationality: "iran" for "Iranians"."""
    name = fold(name).replace(".", "")
    name = _SAME_COUNTRY.get(name, name)
    # Twice, because a country's own name may end as a nationality does: "Sudan", "Sudanese".
    return _ENDING.sub("", _ENDING.sub("", name))


def find_acronyms(text: str) -> dict[str, list[str]]:
    """Maps the acronym of each run of 2 to 6 capitalised words to those words.

    A name with linking words gives two acronyms: "Bank of England" gives "BOE" and "BE".
    """
    acronyms = {}
    for is_name, group in itertools.groupby(
        name_parts(text), lambda word: word[0].isupper() or word in _LINKING_WORDS
    ):
        run = list(group) if is_name else []
        for run_words in (run, [word for word in run if word[0].isupper()]):
            for first in range(len(run_words)):
                for last in range(first + 1, min(first + 6, len(run_words))):
                    if run_words[first][0].isupper() and run_words[last][0].isupper():
                        name = run_words[first : last + 1]
                        acronyms["".join(word[0] for word in name).upper()] = name
    return acronyms
