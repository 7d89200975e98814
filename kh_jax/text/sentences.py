"""Splits news text into sentences.

English is split by rules, so that no model has to be downloaded. Other languages use sentencex, with
corrections for titles and initials. Here a "stop" is any mark that can end a sentence.
"""

import re
from collections.abc import Iterator

import regex

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import is_stop_word

# Abbreviations that never end a sentence, because a name or an example always follows.
_TITLES = frozenset(
    """mr mrs ms messrs mme mlle dr drs prof rev fr hon rt pres gov govs sen sens rep reps amb atty supt
    insp det gen lt lieut col maj capt cmdr cdr adm brig sgt cpl pfc pvt spc mt v vs e.g i.e cf viz
    """.split()  # noqa: SIM905
)
# These may end a sentence or stand inside one, and so may initials ("W.", "U.S.", "p.m.").
_ABBREVIATIONS = frozenset(
    """inc corp co cos ltd bros pty plc cie mfg intl dept univ assn govt jr sr esq st ste ft ave blvd rd hwy
    etc al approx est ph.d jan feb mar apr jun jul aug sep sept oct nov dec tue tues thu thur thurs fri
    ala ariz calif colo conn fla ga kan kans ky la md mich minn mo mont neb nev okla pa tenn tex va vt wis
    wyo""".split()  # noqa: SIM905
)
# These are abbreviations only before a number: "No. 1", but "He said no. Nobody minded."
_ABBREVIATIONS_BEFORE_NUMBERS = frozenset("no nos vol fig p pp art sec ch op ext tel prop rs c ca".split())  # noqa: SIM905
# After an abbreviation, a capital need not start a sentence ("U.S. Senate"). These words, when
# capitalised, do start one, because they are seldom part of a name.
_SENTENCE_OPENERS = frozenset(
    """a about according additionally after all also although among an and another any as asked at because
    before both but by despite during each earlier even for from he her here his how however i if in instead
    it its last later many meanwhile more most much my neither no not now of officials on once one
    only other others our several she since so some such that the their then there these they this those
    though to under until we what when where whether while who why with yet you""".split()  # noqa: SIM905
)

# sentencex wrongly ends a sentence after many titles ("Mme. ", "Dra. ") and initials ("J. ", "Ph. ").
_NON_ENGLISH_TITLE = regex.compile(
    r"(?<![\w-])(?:MM?|Mmes?|Mlles?|Me|Mgr|Pr|Ste?|Sra?|Srta|Mrs?|Ms|Sn|Doç|Dl|Dna|Jl"
    r"|[Dd]ra?|[Pp]rof|[Dd]hr|[Mm]evr|mgr|[Ii]ng)\. $"
)
_NON_ENGLISH_INITIAL = regex.compile(
    r"(?<![^\s.(«“\"'’-])(?:\p{Lu}|Ch|Ph|Th|[\p{L}&&[\p{Arabic}\p{Hebrew}]])\. $", regex.V1
)
# Function words that also open a surname: "J. Le Goff", "A. Van Dam".
_PARTICLE = regex.compile(r"(?:Al|Da|Das|De|Del|Della|Di|Do|Dos|Du|El|La|Le|Lo|Ten|Ter|Van|Von)[ -]\p{Lu}")
_FIRST_WORD = regex.compile(r"[\p{L}\p{M}]+")

_OPENING_MARKS = "\"'`“‘«([{<"
_CLOSING_MARKS = "\"'”’»)]}"
# The stop, any closing quotation marks, and a space. Tokenised text has a space before its closing ''.
_STOP = re.compile(r"([.!?…।؟])[\"'”’»)\]}]*(?: (?:''|”)(?= ))? |[。！？][」』”）]* ?")
# A stop with no space after it, where paragraphs were joined: "its walls.The library".
_STOP_WITHOUT_SPACE = regex.compile(
    r"(?<=[\p{L}\p{N}%)\]\"”’])[.!?][\"”’)]?(?=[\"“‘]?(?:\p{Lu}\p{Ll}|[AI][ '’]))"
    r"|(?<=\p{Ll}{3})[.!?][\"”’)]?(?=\p{Lu}[\p{Lu}.])"
)
# What follows a dot inside a URL, an email address or a file name, such as "com", "pdf" or "smith@".
_IN_ADDRESS = re.compile(r"(?i:com|org|net|gov|edu|io|co|js|pdf|html?|docx?|jpe?g|png|txt|exe)\b|[\w.-]*[@/]")
# Initials without their last dot, such as "w" or "u.s".
_INITIALS = re.compile(r"(?:[^\W\d_]\.)*[^\W\d_]")
_LAST_WORD = re.compile(r"[\w.&]*$")
_NEXT_WORD = re.compile(r"[^\W_]+[.-]?")
_LIST_NUMBER = re.compile(r"\(?\d{1,2}")
# The start of a list item, such as "* " or "1) The".
_LIST_ITEM = re.compile(r"[*•]\s|\d{1,2}\)\s+[A-Z]")
_MAX_WRAPPED_LINE_LENGTH = 120
_CONTEXT = 24  # characters read on either side of a stop


def split_sentences(text: str, language: str = ENGLISH) -> list[str]:
    """Returns the sentences of `text` in order. Each run of white space becomes one space, and no text is
    lost.

    Args:
        text: one or more paragraphs, which may be hard-wrapped.
        language: a two-letter code.
    """
    paragraphs = map(_add_missing_spaces, _paragraphs(text))
    if language != ENGLISH:
        return [sentence for paragraph in paragraphs for sentence in _split_non_english(paragraph, language)]
    has_capitals = not text.islower()
    sentences = []
    for paragraph in paragraphs:
        start = 0
        for stop in _STOP.finditer(paragraph):
            before = paragraph[max(start, stop.start() - _CONTEXT) : stop.start()]
            after = paragraph[stop.end() : stop.end() + _CONTEXT]
            if stop[1] is None or _ends_sentence(before, stop[0].rstrip(), after, has_capitals):
                sentences.append(paragraph[start : stop.end()].rstrip())
                start = stop.end()
        if start < len(paragraph):
            sentences.append(paragraph[start:])
    return sentences


def _split_non_english(paragraph: str, language: str) -> list[str]:
    import sentencex

    sentences: list[str] = []
    for piece in sentencex.segment(language, paragraph):  # Each piece keeps the space after it.
        if sentences and _continues_sentence(sentences[-1][-_CONTEXT:], piece, language):
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _continues_sentence(before: str, after: str, language: str) -> bool:
    """Whether sentencex was wrong to end a sentence between `before` and `after`.

    A break after a title is always wrong. A break after an initial is wrong too, unless a capitalised
    function word follows, as in "vitamine C. Le médecin".
    """
    if _NON_ENGLISH_TITLE.search(before):
        return True
    if not _NON_ENGLISH_INITIAL.search(before) or not (word := _FIRST_WORD.match(after)):
        return False
    is_initial = after[1:2] == "."
    opens_sentence = word[0].istitle() and is_stop_word(word[0], language) and not _PARTICLE.match(after)
    return is_initial or not opens_sentence


def _paragraphs(text: str) -> Iterator[str]:
    """Yields each paragraph as one line.

    A blank line, a deeper indent or a bullet starts a paragraph. So does any new line, unless the text is
    hard-wrapped. A line that begins in lower case always continues its paragraph.
    """
    lines = text.splitlines()
    is_hard_wrapped = all(len(line) <= _MAX_WRAPPED_LINE_LENGTH for line in lines)
    words: list[str] = []
    last_indent = 0
    for line in lines:
        content = line.lstrip()
        indent = len(line) - len(content)
        may_open = not is_hard_wrapped or indent > last_indent
        if words and (not content or _LIST_ITEM.match(content) or (may_open and not content[0].islower())):
            yield " ".join(words)
            words = []
        words += content.split()
        last_indent = indent
    if words:
        yield " ".join(words)


def _add_missing_spaces(paragraph: str) -> str:
    """Adds the missing space between sentences that were joined, as in "its walls.The library"."""

    def spaced(stop: regex.Match[str]) -> str:
        before = paragraph[max(0, stop.start() - _CONTEXT) : stop.start()]
        after = paragraph[stop.end() : stop.end() + _CONTEXT]
        in_address = re.search(r"@|//|www\.", before.rpartition(" ")[2]) or _IN_ADDRESS.match(after)
        if in_address or not _ends_sentence(before, stop[0], after, True):
            return stop[0]
        # A straight quotation mark belongs to the next sentence, unless it closes an open quotation.
        earlier = paragraph.rfind('"', 0, stop.start())
        is_open = earlier >= 0 and paragraph[earlier + 1].isalnum()
        return f"{stop[0][0]} {stop[0][1]}" if stop[0].endswith('"') and not is_open else f"{stop[0]} "

    return _STOP_WITHOUT_SPACE.sub(spaced, paragraph)


def _ends_sentence(before: str, stop: str, after: str, has_capitals: bool) -> bool:
    """Whether `stop` and its closing marks end a sentence. `has_capitals` is false for lower-case text."""
    after = after.lstrip(_OPENING_MARKS + " ")
    first = after[:1]
    if not first or first in ".,;:!?" + _CLOSING_MARKS:
        return False
    if first.islower() and has_capitals and not after[1:2].isupper():  # "eBay" may open a sentence
        return False
    if stop[0] != ".":
        return True
    if before.endswith(" "):  # tokenised text, or the last dot of ". . ."
        return not before.endswith(". ")
    if _LIST_NUMBER.fullmatch(before):
        return False

    word = _LAST_WORD.findall(before)[0].lower()
    if (word in _TITLES and stop == ".") or (word in _ABBREVIATIONS_BEFORE_NUMBERS and first.isdigit()):
        return False
    is_initials = _INITIALS.fullmatch(word) and not before.lower().endswith(("'s", "’s", "'t", "’t"))
    if stop == "." and (is_initials or word in _ABBREVIATIONS):
        next_word = _NEXT_WORD.match(after)
        opener = next_word[0] if next_word else ""
        # In text that is all in one case, nothing shows that "the" or "IN" opens a sentence.
        return opener.istitle() and (opener.lower() in _SENTENCE_OPENERS or opener in ("Mr.", "Mrs.", "Ms."))
    return True
