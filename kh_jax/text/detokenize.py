"""Turns a model's tokenised output back into normal text.

Many tokenizers lose spacing, capitals and accents, and some mask digits. Most words of a headline also occur
in its article, so what was lost is copied from there where possible. Rules of English decide the rest.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass

import regex

from kh_jax.text.languages import stem
from kh_jax.text.names import find_acronyms, name_root
from kh_jax.text.numbers import find_numbers
from kh_jax.text.spacing import CLITICS, Token, remove_spaces, tokenize
from kh_jax.text.words import contains_phrase, fold, is_stop_word

_TREEBANK = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "``": '"', "''": '"'}
# A punctuation mark that touches another character. BERT splits all of them off, so text with one is not raw
# BERT output.
_ATTACHED_MARK = regex.compile(r"\S[\p{P}$+<=>^`|~]|[\p{P}$+<=>^`|~]\S")
_ALWAYS_CAPITALS = frozenset({"i", "us", "uk", "eu", "un", "usa", "tv"})
_LOWER_CASE_ABBREVIATIONS = frozenset({"a.m.", "p.m.", "e.g.", "i.e."})
# What follows the "<" of a stock ticker, as in "<ibm.n>". "<unk>" is not one.
_TICKER = re.compile(r"(?!unk>)[a-z]{1,6}(?:\.[a-z]{1,2})?>")
# Endings that suggest an ordinary word and not a name, as in "Rising" or "Prices".
_COMMON_ENDING = re.compile(r"..(?:ing|ed|ly|ion|ment|[^aiouse]s|ies|ces|ses|tes)$")


def restore(text: str, article: str, *, cased: bool, keyphrase: str = "") -> str:
    """Returns `text` with split punctuation joined and, unless `cased`, with capitals and accents restored.

    Where the article has the same run of tokens, its spelling and spacing are used. Elsewhere, rules of
    English decide. A cased model's text that is already joined is returned as it is.

    Args:
        text: a model's decoded output, such as "u . s . rates rise".
        article: the article that the model read.
        cased: whether the model's tokenizer keeps letter case.
        keyphrase: if `text` has this phrase's tokens, the result has it as whole words, even where the rules
            would join it to its neighbours.
    """
    if cased and _ATTACHED_MARK.search(text):
        return " ".join(text.split())
    tokens = tokenize(" ".join(_TREEBANK.get(piece, piece) for piece in text.split()))
    source = _index_article(article)
    runs = _matching_runs(tokens, source)
    joined = [not token.gap for token in tokens]
    remove_spaces(tokens, compounds=not cased)
    _copy_spacing(tokens, runs, source)
    for token, was_joined in zip(tokens, joined, strict=True):
        token.gap = "" if was_joined else token.gap
    if not cased:
        _recase(tokens, runs, source)
    _keep_keyphrase_whole(tokens, keyphrase)
    return _join(tokens)


def refill_digits(text: str, article: str) -> str:
    """Returns `text` with each masked number, such as "#.#", replaced by one of the same shape from
    `article`.

    It prefers a number with the same neighbouring words, then one that is not yet used, then the earliest. A
    mask that fits no number is left as it is.

    Args:
        text: the output of a model whose tokenizer replaces every digit with `#`.
        article: the article that the model read, with its digits.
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

        def score(number: re.Match[str]) -> tuple[int, bool, int]:
            number_before, number_after = _neighbours(number)
            shared = len(set(before + after) & set(number_before + number_after))
            nearest = [(before[-1:], number_before[-1:]), (after[:1], number_after[:1])]
            # Each matching adjacent word counts once, and the following word counts once more.
            adjacent = sum(of_mask == of_number for of_mask, of_number in nearest if of_mask) + (
                after[:1] == number_after[:1] != []
            )
            return shared + 2 * adjacent, number[0] not in used, -number.start()

        used.add(best := max(candidates, key=score)[0])
        return best

    # First try a compound such as "##-##" as a whole, and then what is left part by part. A hashtag is
    # skipped.
    text = re.sub(r"#+(?:[-.,:/]#+)+", refill, text)
    return re.sub(r"(?!#[^\W\d]{4})#+(?:[.,]#+)*", refill, text)


def _neighbours(match: re.Match[str]) -> tuple[list[str], list[str]]:
    """Returns the stems of up to three words or signs (% and currencies) on each side of the match."""
    sides = (
        match.string[max(match.start() - 60, 0) : match.start()],
        match.string[match.end() : match.end() + 60],
    )
    before, after = (
        [stem(word) for word in regex.findall(r"\p{L}+|[%\p{Sc}]", fold(side))] for side in sides
    )
    return before[-3:], after[:3]


@dataclass(frozen=True)
class _ArticleIndex:
    """An article's tokens, indexed for look-up. `positions` maps a `Token.key` to its indices in `tokens`."""

    tokens: list[Token]
    positions: dict[str, list[int]]
    lower_case_stems: set[str]  # The stems of the words that are written in lower case.
    name_roots: set[str]  # The roots of the words that are capitalised inside a sentence.
    acronyms: set[str]  # "us" for "U.S.", "nfl" for "National Football League".


@functools.lru_cache(maxsize=8)  # All headlines of one article are restored one after another.
def _index_article(article: str) -> _ArticleIndex:
    article = article.lower() if article.isupper() else article
    tokens = tokenize(article)
    positions = defaultdict(list)
    for index, token in enumerate(tokens):
        positions[token.key].append(index)
    lower_case_words = {token.key for token in tokens if token.text.islower()}
    names = {
        token.key
        for index, token in enumerate(tokens)
        if token.text.istitle() and not _has_opening_capital(tokens, index)
    }
    acronyms = {dotted.replace(".", "") for dotted in re.findall(r"(?:[A-Z]\.){2,}", article)}
    # Initials with a vowel may spell an ordinary word by chance.
    acronyms |= {letters for letters in find_acronyms(article) if not re.search("[AEIOUY]", letters)}
    return _ArticleIndex(
        tokens,
        dict(positions),
        set(map(stem, lower_case_words)),
        set(map(name_root, names)),
        set(map(str.lower, acronyms)),
    )


def _matching_runs(tokens: list[Token], source: _ArticleIndex) -> list[dict[int, int]]:
    """For each token, maps its positions in the article to the length of the matching run there.

    A run is a stretch of consecutive tokens that both texts share. Its length counts only words.
    """
    runs: list[dict[int, int]] = []
    for token in tokens:
        previous = runs[-1] if runs else {}
        runs.append(
            {
                index: previous.get(index - 1, 0) + (1 if token.is_word else 0)
                for index in source.positions.get(token.key, [])
            }
        )
    # So far each token has the length of its run up to itself. Pass each run's full length backwards.
    for current, following in reversed(list(itertools.pairwise(runs))):
        current.update({index: following[index + 1] for index in current if index + 1 in following})
    return runs


def _copy_spacing(tokens: list[Token], runs: list[dict[int, int]], source: _ArticleIndex) -> None:
    """Copies the article's spacing between two consecutive words, if the article has the same two words with
    the same punctuation between them.

    A match must reach from word to word, because punctuation alone is ambiguous: ". 5" is in both "4.5" and
    "end. 5".
    """
    for first, last in itertools.pairwise(index for index, token in enumerate(tokens) if token.is_word):
        steps = range(1, last - first + 1)
        starts = [index for index in runs[first] if all(index + step in runs[first + step] for step in steps)]
        if starts:
            # Among runs of equal length, take the one with the fewest spaces, so that no word is split.
            best = max(
                starts,
                key=lambda index: (
                    runs[first][index],
                    sum(not source.tokens[index + step].gap for step in steps),
                ),
            )
            for step in steps:
                tokens[first + step].gap = " " if source.tokens[best + step].gap else ""


def _recase(tokens: list[Token], runs: list[dict[int, int]], source: _ArticleIndex) -> None:
    """Restores capitals and accents in place: from the article if it has the word, and otherwise by rule."""
    capitalize = True
    for index, token in enumerate(tokens):
        if not token.is_word:
            capitalize = capitalize or token.key in ("?", "!")
            continue
        if index and token.key in CLITICS and tokens[index - 1].key == "'" and not token.gap:
            continue
        # The article's "us" may be the pronoun. Write "US" if it opens the headline, or if the article names
        # the country and none of the neighbouring words match.
        is_country = token.key == "us" and (
            capitalize or ("us" in source.acronyms and set(runs[index].values()) == {1})
        )
        if runs[index] and not is_country:
            token.text = _spelling(runs[index], source)
        elif token.key in _ALWAYS_CAPITALS or (token.key in source.acronyms and not is_stop_word(token.key)):
            token.text = token.text.upper()
        elif not is_stop_word(token.key) and stem(token.key) not in source.lower_case_stems:
            capitalize = capitalize or (len(token.key) > 3 and name_root(token.key) in source.name_roots)
        if (
            capitalize
            and token.text.islower()
            and fold(capital := token.text.capitalize()) == fold(token.text)
        ):
            token.text = capital
        capitalize = False

    # Fix the case of abbreviations such as "U.S." and "p.m.", and of stock tickers such as "<IBM.N>".
    for index in range(len(tokens) - 2):
        first, stop, second = tokens[index : index + 3]
        letters = f"{first.key}.{second.key}."
        if stop.key == "." and not second.gap and re.fullmatch(r"[a-z]\.[a-z]\.", letters):
            change = str.lower if letters in _LOWER_CASE_ABBREVIATIONS else str.upper
            first.text, second.text = change(first.text), change(second.text)
        if first.key == "<" and _TICKER.match(
            "".join(token.gap + token.key for token in tokens[index + 1 :])
        ):
            for token in itertools.takewhile(lambda token: token.key != ">", tokens[index + 1 :]):
                token.text = token.text.upper()


def _spelling(runs: dict[int, int], source: _ArticleIndex) -> str:
    """Returns the article's most common spelling of a word, among the longest of its `runs`.

    It prefers occurrences inside a sentence, since a capital at the start of one does not indicate a name.
    """
    tokens = source.tokens
    mid_sentence_runs = {index: run for index, run in runs.items() if not _has_opening_capital(tokens, index)}
    longest = max((mid_sentence_runs or runs).values())
    best = [index for index, run in (mid_sentence_runs or runs).items() if run == longest]
    if longest == 1:
        # "Bank" in "Central Bank" says little about the word alone.
        best = [index for index in best if not _in_longer_name(tokens, index)] or best
    spelling = Counter(tokens[index].text for index in best).most_common(1)[0][0]
    if (longest == 1 or not mid_sentence_runs) and is_stop_word(spelling) and spelling != "I":
        return spelling.lower()
    if mid_sentence_runs:
        return spelling

    # The word only ever opens a sentence, so guess whether it is a name.
    following = tokens[best[0] + 1 : best[0] + 2]
    if spelling.isupper() and len(spelling) > 4 and following and following[0].key in "(,-–—:":
        return spelling.capitalize()  # A dateline.
    if not spelling.istitle() or (longest > 1 and _in_longer_name(tokens, best[0])):
        return spelling
    is_common_word = stem(spelling.lower()) in source.lower_case_stems or _COMMON_ENDING.search(spelling)
    return spelling.lower() if is_common_word or (spelling.isalpha() and find_numbers(spelling)) else spelling


def _in_longer_name(tokens: list[Token], index: int) -> bool:
    return (
        sum(token.text.istitle() for token in tokens[max(index - 1, 0) : index + 2]) > 1
        and tokens[index].text.istitle()
    )


def _has_opening_capital(tokens: list[Token], index: int) -> bool:
    """Whether the token is capitalised where any word would be: at the start of a sentence or a quotation."""
    if not tokens[index].text[0].isupper():
        return False
    if index and tokens[index - 1].key in ('"', "'") and not tokens[index].gap:
        return index == 1 or bool(tokens[index - 1].gap)
    if index == 0 or "\n" in tokens[index].gap:
        return True
    after_title = index > 1 and tokens[index - 2].key in ("mr", "mrs", "ms", "dr", "st")
    return (
        bool(tokens[index].gap)
        and tokens[index - 1].key in (".", "!", "?", '"', "-", "—")
        and not after_title
    )


def _keep_keyphrase_whole(tokens: list[Token], keyphrase: str) -> None:
    """Respaces `tokens` in place if joining them would break the keyphrase.

    Its tokens get the keyphrase's own spacing, and if necessary a space separates them from their neighbours.
    """
    phrase_tokens = tokenize(keyphrase)
    keys = [token.key for token in phrase_tokens]
    starts = [
        index
        for index in range(len(tokens))
        if [token.key for token in tokens[index : index + len(keys)]] == keys
    ]
    if not phrase_tokens or not starts or contains_phrase(_join(tokens), keyphrase):
        return
    first, end = starts[0], starts[0] + len(phrase_tokens)
    for token, phrase_token in zip(tokens[first + 1 : end], phrase_tokens[1:], strict=True):
        token.gap = " " if phrase_token.gap else ""
    for token, phrase_token in zip(tokens[first:end], phrase_tokens, strict=True):
        token.text = token.text if fold(token.text) == fold(phrase_token.text) else phrase_token.text
    for edge in [*tokens[end : end + 1], tokens[first]]:
        if not contains_phrase(_join(tokens), keyphrase):
            edge.gap = " "


def _join(tokens: list[Token]) -> str:
    return unicodedata.normalize("NFC", "".join(token.gap + token.text for token in tokens).strip())
