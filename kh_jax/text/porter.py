"""Porter's stemmer, in the form that ROUGE 1.5.5 uses.

ROUGE may take up to three endings off in step 4, where Porter takes one. So "agreement" and "professional"
stem differently than in NLTK or Snowball, and neither library gives the official scores.
"""

_STEP_2 = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize", "bli": "ble",
    "alli": "al", "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize", "ation": "ate", "ator": "ate",
    "alism": "al", "iveness": "ive", "fulness": "ful", "ousness": "ous", "aliti": "al", "iviti": "ive",
    "biliti": "ble", "logi": "log",
}  # fmt: skip
_STEP_3 = {"icate": "ic", "ative": "", "alize": "al", "iciti": "ic", "ical": "ic", "ful": "", "ness": ""}
_STEP_4 = dict.fromkeys(
    ["al", "ance", "ence", "er", "ic", "able", "ible", "ant", "ement", "ou", "ism", "ate", "iti", "ous",
     "ive", "ize"], ""
)  # fmt: skip


def stem(word: str) -> str:
    """The stem of a lower-case word. As in ROUGE, words of up to three letters stay as they are."""
    if len(word) <= 3:
        return word
    word = _without_inflection(word)
    word = _replace_ending(word, _STEP_2, 1)
    word = _replace_ending(word, _STEP_3, 1)
    word = _replace_ending(word, _STEP_4, 2)
    word = _replace_ending(word, {"ment": ""}, 2)
    word = _replace_ending(
        word, {"ent": "", "ion": ""} if word.endswith(("sion", "tion")) else {"ent": ""}, 2
    )
    if word.endswith("e") and _measure(word[:-1]) > 0 and not _is_short(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and _measure(word) > 1 else word


def _without_inflection(word: str) -> str:
    """Porter's step 1, which removes plural endings, "ed" and "ing"."""
    if word.endswith(("sses", "ies")):
        word = word[:-2]
    elif not word.endswith("ss"):
        word = word.removesuffix("s")

    base = word.removesuffix("ed") if word.endswith("ed") else word.removesuffix("ing")
    if word.endswith("eed"):
        word = _replace_ending(word, {"eed": "ee"}, 1)
    elif base != word and "v" in _shape(base):
        if base.endswith(("at", "bl", "iz")) or _is_short(base):
            word = base + "e"
        elif base[-2:] == base[-1] * 2 and base[-1] not in "aeiouylsz":
            word = base[:-1]
        else:
            word = base
    return word[:-1] + "i" if word.endswith("y") and "v" in _shape(word[:-1]) else word


def _replace_ending(word: str, endings: dict[str, str], min_measure: int) -> str:
    """Replaces the word's longest ending in `endings`, if the stem's `_measure` is at least `min_measure`."""
    ending = max(filter(word.endswith, endings), key=len, default=None)
    if ending is None or _measure(word[: -len(ending)]) < min_measure:
        return word
    return word[: -len(ending)] + endings[ending]


def _shape(word: str) -> str:
    """A c for each consonant and a v for each vowel. Y is a vowel after a consonant."""
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape.endswith("c")) else "c"
    return shape


def _measure(word: str) -> int:
    """Porter's m: the number of times that a vowel is followed by a consonant."""
    return _shape(word).count("vc")


def _is_short(word: str) -> bool:
    """One syllable that ends consonant, vowel, consonant, as "hop" does."""
    return _measure(word) == 1 and _shape(word).endswith("cvc") and word[-1] not in "wxy"
