"""The forms that one English name takes: "Iran" and "Iranian", "UN" and "United Nations"."""

import itertools
import re

from kh_jax.text.words import fold, words

_ENDING = re.compile(r"(?<=...)(?:ians?|ans?|ese|ish|is?|ia|ey|[aeoys])$")
# They stand inside a name in small letters: "Anna van der Berg".
PARTICLES = frozenset("al bin da das de del della der den di dos du el ibn la le ten ter van von".split())  # noqa: SIM905
_LINKING_WORDS = ("of", "and", "for", "the", "on")
# Names for one country that no ending relates.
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
    """The words as written, cut at hyphens and without a possessive ending."""
    return [part for word in words(text) for part in re.split(r"['’][sS]$|[-‐‑]", word) if part]


def root(name: str) -> str:
    """What a name shares with its plural and its nationality."""
    name = fold(name).replace(".", "")
    name = _SAME_COUNTRY.get(name, name)
    # Twice, because a country's own name may end as a nationality does: "Sudan", "Sudanese".
    return _ENDING.sub("", _ENDING.sub("", name))


def initials(text: str) -> dict[str, list[str]]:
    """The acronym of each run of 2 to 6 capitalised words, with and without its "of" and "and"."""
    found = {}
    for named, group in itertools.groupby(name_parts(text), lambda w: w[0].isupper() or w in _LINKING_WORDS):
        run = list(group) if named else []
        for kept in (run, [word for word in run if word[0].isupper()]):
            for first in range(len(kept)):
                for last in range(first + 1, min(first + 6, len(kept))):
                    if kept[first][0].isupper() and kept[last][0].isupper():
                        name = kept[first : last + 1]
                        found["".join(word[0] for word in name).upper()] = name
    return found
