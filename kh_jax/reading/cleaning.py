"""Mends what scraping and saving leave in a text."""

import html
import html.entities
import re
import unicodedata
from collections import Counter

_BLOCK_TAGS = (
    "p|div|h[1-6]|ul|ol|li|table|tr|blockquote|section|article|figure|figcaption|pre|hr|header|footer"
)
_OTHER_TAGS = (
    "a|abbr|b|big|body|br|center|cite|code|em|font|head|html|i|iframe|img|link|meta|small|span|strong|"
    "sub|sup|tbody|td|th|thead|time|u"
)
_TAG = re.compile(rf"<(/?)({_BLOCK_TAGS}|{_OTHER_TAGS})((?:\s+[\w:-]+\s*=[^<>]*)?\s*/?)>", re.IGNORECASE)
_BLOCK = re.compile(_BLOCK_TAGS)
_HIDDEN = re.compile(r"<(?:!--|(script|style)\b[^<>]*>|!doctype[^<>]*>)", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_SURROGATE = re.compile("[\ud800-\udfff]")
# A terminal's colour codes, control and zero-width characters, and Excel's carriage return.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff]|_x000D_")
# Windows-1252's quotation marks and dashes, in text that was once read as Latin-1.
_C1_CONTROLS = re.compile("[\x80-\x84\x86-\x9f]")
_WORD = re.compile(r"\w+")


def clean(text: str, changed: Counter[str]) -> str:
    """Paragraphs end up one blank line apart, and words one space apart. Repairs are counted in `changed`."""
    if not text.isascii():
        if _SURROGATE.search(text):
            changed["stray bytes read as Windows-1252"] += 1
            text = _SURROGATE.sub(_windows_character, text)
        text = unicodedata.normalize("NFC", _C1_CONTROLS.sub(_windows_character, text))
    if "&" in text or "<" in text:
        plain = _without_tags(_ENTITY.sub(_entity, text))
        if plain != text:
            changed["HTML tags or entities cleaned"] += 1
        text = plain
    if "_x000D_" in text or not text.replace("\n", "").isprintable():
        text = _INVISIBLE.sub("", text)
    text = "\n".join(" ".join(line.split()) for line in text.splitlines()).strip()
    return re.sub(r"\n{3,}", "\n\n", text) if "\n\n\n" in text else text


def clean_line(text: str, changed: Counter[str]) -> str:
    return " ".join(clean(text, changed).split())


def _windows_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    is_byte = code < 0x100 or 0xDC80 <= code <= 0xDCFF
    return bytes([code & 0xFF]).decode("cp1252", "replace") if is_byte else "\ufffd"


def _entity(match: re.Match[str]) -> str:
    """Needs the semicolon and a whole name: `html.unescape` alone turns "R&D&notes" into "R&D¬es"."""
    name = match[1]
    if name.startswith("#"):
        return html.unescape(f"&{name};")
    return html.entities.html5.get(f"{name};", match[0].replace("&amp;", "&"))


def _without_tags(text: str) -> str:
    if "<" not in text:
        return text
    text = _without_hidden(text)
    closed = {match[2] for match in _TAG.finditer(text) if match[1]}

    def replace(match: re.Match[str]) -> str:
        name = match[2]
        # <P>, <BR> and <B> are also tickers. In capitals, a tag needs attributes or a closing tag.
        if not (name.islower() or match[3] or (closed and (name in closed or name in ("BR", "P", "HR")))):
            return match[0]
        name = name.lower()
        return "\n\n" if _BLOCK.fullmatch(name) else {"br": "\n", "td": " ", "th": " "}.get(name, "")

    return _TAG.sub(replace, text)


def _without_hidden(text: str) -> str:
    """Removes comments, scripts and styles in one pass; a lazy pattern is quadratic on unclosed ones."""
    kept, start = [], 0
    while opening := _HIDDEN.search(text, start):
        end = opening.end()
        if opening[1] or opening[0] == "<!--":
            closing = re.compile(f"</{opening[1]}>" if opening[1] else "-->", re.IGNORECASE).search(text, end)
            if closing is None:
                break
            end = closing.end()
        kept.append(text[start : opening.start()])
        start = end
    return "".join(kept) + text[start:]


def without_headline(article: str, headline: str) -> str:
    """Removes a copy of the headline from the top of the article: a model would learn only to copy it.

    A first sentence that merely begins with the headline's words stays.
    """
    wanted = _WORD.findall(headline.casefold())
    end = count = 0
    for word, match in zip(wanted, _WORD.finditer(article), strict=False):
        if match[0].casefold() != word:
            return article
        end, count = match.end(), count + 1
    gap = re.compile(r"[^\w\s]*(?:\s+[-–—|:]+(?=\s))?\s+").match(article, end)
    if not wanted or count < len(wanted) or gap is None:
        return article
    rest = article[gap.end() :]
    opens_anew = not rest[:1].islower() and not gap[0].startswith((",", ";"))
    own_line = "\n" in gap[0] and (opens_anew or "\n\n" in gap[0])
    # Scrapers often join title and body with a space or a dash.
    joined = count >= 4 and opens_anew and (bool(gap[0].strip()) or article.startswith(headline))
    return rest if own_line or joined else article
