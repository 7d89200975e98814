"""Mends what scraping and saving leave in a text."""

import html
import html.entities
import re
import unicodedata
from collections import Counter

import lxml.html
from lxml import etree
from lxml.html import defs

from kh_jax.reading.stray_bytes import mended

HTML_TAGS = defs.tags - defs.nonstandard_tags | {"main", "picture"}
_HIDDEN = "head title script style noscript template svg nav button select video audio".split()  # noqa: SIM905
_BLOCKS = "p div h1 h2 h3 h4 h5 h6 ul ol li dl dt dd table tr blockquote pre hr figure figcaption"
_GAPS = dict.fromkeys(f"{_BLOCKS} section article main aside header footer".split(), "\n\n")
_GAPS |= {"br": "\n", "td": " ", "th": " "}
_ATTRIBUTES = r"""(?:\s+[\w:-]+)*?\s+[\w:-]+\s*(?==)(?:="[^"<]*"(?=[\s/>])|[^<>])*+|(?:\s+[\w:-]+)*+\s*/?"""
_BOOLEAN_ATTRIBUTES = re.compile(
    r"(?:\s+(?:controls|muted|autoplay|loop|playsinline|allowfullscreen|async|defer|hidden|open|disabled|checked"
    r"|selected|required|readonly|multiple|reversed|download|itemscope|nowrap|noshade|data-[\w-]+))+\s*/?"
)
_TAG = re.compile(rf"</?([a-z][\w:-]*)({_ATTRIBUTES})>|<!--|[<&]", re.I)
_DECLARATION = re.compile(r"<(?:\?xml|!doctype|!\[(?:end)?if)[^<>]*(?<!--)>", re.I)
_SHORTCODE = re.compile(
    r"\[(caption|embed)\b[^]\[]*\][^[]*\[/\1\]|\[/?(?:gallery|audio|video|vc_\w+)(?: \w+=[^]\[]*)?\]"
)
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
# A terminal's colour codes, control and zero-width characters, and Excel's carriage return.
INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ufffe\uffff]|_x000D_")
_WORD = re.compile(r"\w+")


def clean(text: str, changed: Counter[str]) -> str:
    """Paragraphs end up one blank line apart, and words one space apart. Repairs are counted in `changed`."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", mended(text))
    plain = _ENTITY.sub(_entity, text) if "&" in text else text
    is_marked_up = plain != text
    if "_x000D_" in plain or not plain.replace("\n", "").isprintable():
        plain = "\n".join(INVISIBLE.sub("", plain).replace("\x1f", " ").splitlines())
    text = _without_tags(_SHORTCODE.sub("", plain)) if "<" in plain or "[" in plain else plain
    if is_marked_up or text != plain:
        changed["HTML tags or entities cleaned"] += 1
    text = "\n".join(" ".join(line.split()) for line in text.splitlines()).strip()
    return re.sub(r"\n{3,}", "\n\n", text) if "\n\n\n" in text else text


def clean_line(text: str, changed: Counter[str]) -> str:
    return " ".join(clean(text, changed).split())


def _entity(match: re.Match[str]) -> str:
    """Needs the semicolon and a whole name: `html.unescape` alone turns "R&D&notes" into "R&D¬es"."""
    if match[1].startswith("#"):
        return html.unescape(f"&{match[1]};")
    return html.entities.html5.get(f"{match[1]};", match[0].replace("&amp;", "&"))


def _without_tags(text: str) -> str:
    """News has angle brackets of its own: <SRD>, <P> and <Time Inc> are companies. lxml gets them escaped."""
    closed = set(map(str.lower, re.findall(r"</([\w:-]+)>", text)))
    has_comment = "-->" in text
    text = text.replace("<![CDATA[", "").replace("]]>", "") if "<![CDATA[" in text else text

    def kept(match: re.Match[str]) -> str:
        name, lower = match[1] or "", (match[1] or "").lower()
        attributes = match[2] or ""
        has_attributes = "=" in attributes or bool(_BOOLEAN_ATTRIBUTES.fullmatch(attributes))
        if attributes.strip(" \t\n/") and not has_attributes and name not in closed:
            return html.escape(match[0], quote=False)
        is_known = name in HTML_TAGS or (closed and name in ("BR", "P", "HR")) or attributes.strip()
        # What is hidden must be closed, or it would take all that follows.
        if lower in _HIDDEN and (attributes.endswith("/") or (has_attributes and lower not in closed)):
            return ""
        if lower in closed or (is_known and lower not in _HIDDEN) or (has_comment and match[0] == "<!--"):
            # Other tags change no text. Left unclosed, they could nest deeper than lxml reads.
            return "<p>" if lower == "body" else match[0] * (lower in ("", *_HIDDEN, *_GAPS))
        return html.escape(match[0], quote=False)

    if "<" not in (markup := _TAG.sub(kept, _DECLARATION.sub("", text) if "<" in text else text)):
        return html.unescape(markup)
    root = lxml.html.document_fromstring(f"<body>{markup}", lxml.html.HTMLParser(huge_tree=True))
    etree.strip_elements(root, *_HIDDEN, with_tail=False)
    for element in root.iter(*_GAPS):
        element.text = _GAPS[element.tag] * (element.tag != "br") + (element.text or "")
        element.tail = _GAPS[element.tag] + (element.tail or "")
    return str(root.text_content())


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
