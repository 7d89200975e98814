"""Turns a model's output into text as people write it, with the article as the guide."""

import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass

import regex

from kh_jax.text.languages import stem
from kh_jax.text.names import initials, root
from kh_jax.text.numbers import find_numbers
from kh_jax.text.spacing import CLITICS, Token, close_up, tokenize
from kh_jax.text.words import contains_phrase, fold, is_stop_word

_TREEBANK = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "``": '"', "''": '"'}
# BERT splits all of these off, so text in which one touches a word did not come from it.
_ATTACHED_MARK = regex.compile(r"\S[\p{P}$+<=>^`|~]|[\p{P}$+<=>^`|~]\S")
_ALWAYS_CAPITALS = frozenset({"i", "us", "uk", "eu", "un", "usa", "tv"})
_SMALL_ABBREVIATIONS = frozenset({"a.m.", "p.m.", "e.g.", "i.e."})
_TICKER = re.compile(r"(?!unk>)[a-z]{1,6}(?:\.[a-z]{1,2})?>")
_COMMON_ENDING = re.compile(r"..(?:ing|ed|ly|ion|ment|[^aiouse]s|ies|ces|ses|tes)$")


def restore(text: str, article: str, *, cased: bool, keyphrase: str = "") -> str:
    """Joins split punctuation, and unless the model is `cased`, restores capitals and accents.

    Where the article has a run of the same tokens, its spelling and spacing win; elsewhere rules of English
    decide. A cased model's text that is already joined comes back as it is. If `text` holds the tokens of
    `keyphrase`, the result holds it as whole words, even where the rules would join it to its neighbours.
    """
    if cased and _ATTACHED_MARK.search(text):
        return " ".join(text.split())
    tokens = tokenize(" ".join(_TREEBANK.get(piece, piece) for piece in text.split()))
    source = _read(article)
    runs = _runs(tokens, source)
    joined = [not token.gap for token in tokens]
    close_up(tokens, compounds=not cased)
    _copy_spacing(tokens, runs, source)
    for token, was_joined in zip(tokens, joined, strict=True):
        token.gap = "" if was_joined else token.gap
    if not cased:
        _recase(tokens, runs, source)
    if keyphrase:
        _protect(tokens, keyphrase)
    return _join(tokens)


def refill_digits(text: str, article: str) -> str:
    """Replaces each number masked with `#` by one of the article's that has the same shape.

    It prefers a number with the same words beside it, then one not yet used, then the earliest. A mask that
    fits no number stays.
    """
    numbers: dict[str, list[re.Match[str]]] = defaultdict(list)
    for pattern in (r"\d+(?:[-.,:/]\d+)*", r"\d+(?:[.,]\d+)*"):
        for number in re.finditer(pattern, article):
            numbers[re.sub(r"\d", "#", number[0])].append(number)
    used: set[str] = set()

    def refill(mask: re.Match[str]) -> str:
        if not (candidates := numbers[mask[0]]):
            return mask[0]
        before, after = _neighbours(mask)

        def merit(number: re.Match[str]) -> tuple[int, bool, int]:
            its_before, its_after = _neighbours(number)
            shared = len(set(before + after) & set(its_before + its_after))
            adjacent = (before[-1:] == its_before[-1:] != []) + (after[:1] == its_after[:1] != [])
            return shared + 2 * adjacent, number[0] not in used, -number.start()

        used.add(best := max(candidates, key=merit)[0])
        return best

    # First "##-##" as a whole, then what is left part by part. A hashtag is not a number.
    text = re.sub(r"#+(?:[-.,:/]#+)+", refill, text)
    return re.sub(r"(?!#[^\W\d]{4})#+(?:[.,]#+)*", refill, text)


def _neighbours(match: re.Match[str]) -> tuple[list[str], list[str]]:
    """Up to three words and signs on either side."""
    sides = (
        match.string[max(match.start() - 60, 0) : match.start()],
        match.string[match.end() : match.end() + 60],
    )
    before, after = (
        [stem(word) for word in regex.findall(r"\p{L}+|[%\p{Sc}]", fold(side))] for side in sides
    )
    return before[-3:], after[:3]


@dataclass(frozen=True)
class _Source:
    """The article, indexed."""

    tokens: list[Token]
    positions: dict[str, list[int]]
    small_stems: set[str]  # Of the words written in lower case.
    name_roots: set[str]  # Of the words capitalised inside a sentence.
    acronyms: set[str]  # "us" for "U.S.", "nfl" for "National Football League".


@functools.lru_cache(maxsize=8)  # An article's headlines come one after another.
def _read(article: str) -> _Source:
    article = article.lower() if article.isupper() else article
    tokens = tokenize(article)
    positions = defaultdict(list)
    for at, token in enumerate(tokens):
        positions[token.key].append(at)
    small = {token.key for token in tokens if token.text.islower()}
    names = {
        t.key for at, t in enumerate(tokens) if t.text.istitle() and not _has_opening_capital(tokens, at)
    }
    acronyms = {found.replace(".", "") for found in re.findall(r"(?:[A-Z]\.){2,}", article)}
    # Initials with a vowel may spell an ordinary word by chance.
    acronyms |= {letters for letters in initials(article) if not re.search("[AEIOUY]", letters)}
    return _Source(
        tokens, dict(positions), set(map(stem, small)), set(map(root, names)), set(map(str.lower, acronyms))
    )


def _runs(tokens: list[Token], source: _Source) -> list[dict[int, int]]:
    """For each token: its places in the article, and how many words the two texts share in a row there."""
    ending: list[dict[int, int]] = []
    for token in tokens:
        previous = ending[-1] if ending else {}
        ending.append(
            {at: previous.get(at - 1, 0) + token.is_word for at in source.positions.get(token.key, [])}
        )
    for current, following in reversed(list(itertools.pairwise(ending))):
        current.update({at: following[at + 1] for at in current if at + 1 in following})
    return ending


def _copy_spacing(tokens: list[Token], runs: list[dict[int, int]], source: _Source) -> None:
    """Copies from word to word. A mark alone says too little: ". 5" is in both "4.5" and "end. 5"."""
    for first, last in itertools.pairwise(at for at, token in enumerate(tokens) if token.is_word):
        steps = range(1, last - first + 1)
        places = [at for at in runs[first] if all(at + step in runs[first + step] for step in steps)]
        if places:
            # Of equal runs the tightest, which keeps a word of the article in one piece.
            best = max(
                places, key=lambda at: (runs[first][at], sum(not source.tokens[at + s].gap for s in steps))
            )
            for step in steps:
                tokens[first + step].gap = " " if source.tokens[best + step].gap else ""


def _recase(tokens: list[Token], runs: list[dict[int, int]], source: _Source) -> None:
    opens = True
    for at, token in enumerate(tokens):
        if not token.is_word:
            opens = opens or token.key in ("?", "!")
            continue
        if at and token.key in CLITICS and tokens[at - 1].key == "'" and not token.gap:
            continue
        # Written out in the article, "us" may be the pronoun; but not where it opens a headline.
        lone_us = token.key == "us" and (opens or ("us" in source.acronyms and set(runs[at].values()) == {1}))
        if runs[at] and not lone_us:
            token.text = _spelling(runs[at], source)
        elif token.key in _ALWAYS_CAPITALS or (token.key in source.acronyms and not is_stop_word(token.key)):
            token.text = token.text.upper()
        elif not is_stop_word(token.key) and stem(token.key) not in source.small_stems:
            opens = opens or (len(token.key) > 3 and root(token.key) in source.name_roots)
        if opens and token.text.islower() and fold(capital := token.text.capitalize()) == fold(token.text):
            token.text = capital
        opens = False

    for at in range(len(tokens) - 2):
        first, stop, second = tokens[at : at + 3]
        letters = f"{first.key}.{second.key}."
        if stop.key == "." and not second.gap and re.fullmatch(r"[a-z]\.[a-z]\.", letters):
            change = str.lower if letters in _SMALL_ABBREVIATIONS else str.upper
            first.text, second.text = change(first.text), change(second.text)
        if first.key == "<" and _TICKER.match("".join(token.gap + token.key for token in tokens[at + 1 :])):
            for token in itertools.takewhile(lambda token: token.key != ">", tokens[at + 1 :]):
                token.text = token.text.upper()


def _spelling(places: dict[int, int], source: _Source) -> str:
    """The commonest spelling among the longest runs, by choice where a capital does not open a sentence."""
    tokens = source.tokens
    telling = {at: run for at, run in places.items() if not _has_opening_capital(tokens, at)}
    longest = max((telling or places).values())
    best = [at for at, run in (telling or places).items() if run == longest]
    if longest == 1:
        # "Bank" in "Central Bank" says little about the word alone.
        best = [at for at in best if not _in_longer_name(tokens, at)] or best
    spelling = Counter(tokens[at].text for at in best).most_common(1)[0][0]
    if (longest == 1 or not telling) and is_stop_word(spelling) and spelling != "I":
        return spelling.lower()
    if telling:
        return spelling

    following = tokens[best[0] + 1 : best[0] + 2]
    if spelling.isupper() and len(spelling) > 4 and following and following[0].key in "(,-–—:":
        return spelling.capitalize()  # A dateline.
    if not spelling.istitle() or (longest > 1 and _in_longer_name(tokens, best[0])):
        return spelling
    common = stem(spelling.lower()) in source.small_stems or _COMMON_ENDING.search(spelling)
    return spelling.lower() if common or (spelling.isalpha() and find_numbers(spelling)) else spelling


def _in_longer_name(tokens: list[Token], at: int) -> bool:
    return (
        sum(token.text.istitle() for token in tokens[max(at - 1, 0) : at + 2]) > 1
        and tokens[at].text.istitle()
    )


def _has_opening_capital(tokens: list[Token], at: int) -> bool:
    if not tokens[at].text[0].isupper():
        return False
    if at and tokens[at - 1].key in ('"', "'") and not tokens[at].gap:
        return at == 1 or bool(tokens[at - 1].gap)
    if at == 0 or "\n" in tokens[at].gap:
        return True
    after_title = at > 1 and tokens[at - 2].key in ("mr", "mrs", "ms", "dr", "st")
    return bool(tokens[at].gap) and tokens[at - 1].key in (".", "!", "?", '"', "-", "—") and not after_title


def _protect(tokens: list[Token], keyphrase: str) -> None:
    """Spaces the keyphrase's tokens as the keyphrase does, and if need be parts them from the rest."""
    wanted = tokenize(keyphrase)
    keys = [token.key for token in wanted]
    starts = [at for at in range(len(tokens)) if [t.key for t in tokens[at : at + len(keys)]] == keys]
    if not wanted or not starts or contains_phrase(_join(tokens), keyphrase):
        return
    first, end = starts[0], starts[0] + len(wanted)
    for token, model in zip(tokens[first + 1 : end], wanted[1:], strict=True):
        token.gap = " " if model.gap else ""
    for token, model in zip(tokens[first:end], wanted, strict=True):
        token.text = token.text if fold(token.text) == fold(model.text) else model.text
    for edge in [*tokens[end : end + 1], tokens[first]]:
        if not contains_phrase(_join(tokens), keyphrase):
            edge.gap = " "


def _join(tokens: list[Token]) -> str:
    return unicodedata.normalize("NFC", "".join(token.gap + token.text for token in tokens).strip())
