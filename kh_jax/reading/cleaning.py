"""Cleans scraped text: removes HTML and control characters, decodes entities, and normalises spacing."""

import html
import html.entities
import itertools
import re
import unicodedata
from collections import Counter

import lxml.html
from lxml import etree
from lxml.html import defs

from kh_jax.reading.stray_bytes import repair_stray_bytes

HTML_TAGS = defs.tags - defs.nonstandard_tags | {"main", "picture"}
# Elements whose content is not part of the text.
_HIDDEN_TAGS = "head title script style noscript template svg nav button select video audio".split()  # noqa: SIM905
_BLOCK_TAGS = """
    p div h1 h2 h3 h4 h5 h6 ul ol li dl dt dd table tr blockquote pre hr figure figcaption section article
    main aside header footer"""
# The white space that takes the place of each tag.
_SEPARATORS = dict.fromkeys(_BLOCK_TAGS.split(), "\n\n") | {"br": "\n", "td": " ", "th": " "}
# What may follow a tag's name: attributes with a value (` href="/a"`), or bare words (` controls`, ` Inc`).
_ATTRIBUTES = r"""(?:\s+[\w:-]+)*?\s+[\w:-]+\s*(?==)(?:="[^"<]*"(?=[\s/>])|[^<>])*+|(?:\s+[\w:-]+)*+\s*/?"""
# Attributes that HTML allows without a value, as in `<video controls muted>`.
_BOOLEAN_ATTRIBUTES = re.compile(
    r"(?:\s+(?:controls|muted|autoplay|loop|playsinline|allowfullscreen|async|defer|hidden|open|disabled|checked"
    r"|selected|required|readonly|multiple|reversed|download|itemscope|nowrap|noshade|data-[\w-]+))+\s*/?"
)
# A tag (group 1 is its name, group 2 its attributes), the start of a comment, or a lone "<" or "&".
_TAG = re.compile(rf"</?([a-z][\w:-]*)({_ATTRIBUTES})>|<!--|[<&]", re.I)
# Matches `<?xml version="1.0"?>`, `<!DOCTYPE html>` and `<![endif]>`.
_DECLARATION = re.compile(r"<(?:\?xml|!doctype|!\[(?:end)?if)[^<>]*(?<!--)>", re.I)
# WordPress shortcodes, such as `[caption id="1"]A photo[/caption]` and `[gallery ids="1,2"]`.
_SHORTCODE = re.compile(
    r"\[(caption|embed)\b[^]\[]*\][^[]*\[/\1\]|\[/?(?:gallery|audio|video|vc_\w+)(?: \w+=[^]\[]*)?\]"
)
# Matches "&eacute;", "&#233;" and "&#xE9;", also if they were escaped again, as in "&amp;eacute;".
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
# A terminal's colour codes, control and zero-width characters, and Excel's carriage return.
INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ufffe\uffff]|_x000D_")
_WORD = re.compile(r"\w+")


def clean(text: str, changed: Counter[str]) -> str:
    """Returns plain text with one blank line between paragraphs and one space between words.

    `changed` counts the texts in which HTML tags or entities were cleaned.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", repair_stray_bytes(text))
    decoded = _ENTITY.sub(_decode_entity, text) if "&" in text else text
    had_entities = decoded != text
    if "_x000D_" in decoded or not decoded.replace("\n", "").isprintable():
        decoded = "\n".join(INVISIBLE.sub("", decoded).replace("\x1f", " ").splitlines())
    text = _without_tags(_SHORTCODE.sub("", decoded)) if "<" in decoded or "[" in decoded else decoded
    if had_entities or text != decoded:
        changed["HTML tags or entities cleaned"] += 1
    text = "\n".join(" ".join(line.split()) for line in text.splitlines()).strip()
    return re.sub(r"\n{3,}", "\n\n", text) if "\n\n\n" in text else text


def clean_line(text: str, changed: Counter[str]) -> str:
    return " ".join(clean(text, changed).split())


def _decode_entity(match: re.Match[str]) -> str:
    """Decodes an entity only if its whole name is known. `html.unescape` turns "R&D&notes" into "R&D¬es"."""
    if match[1].startswith("#"):
        return html.unescape(f"&{match[1]};")
    return html.entities.html5.get(f"{match[1]};", match[0].replace("&amp;", "&"))


def _without_tags(text: str) -> str:
    """Removes HTML markup, but keeps angle brackets that belong to the text.

    In news, <SRD>, <P> and <Time Inc> can be companies. They are escaped before lxml parses the text.
    """
    closed_tags = set(map(str.lower, re.findall(r"</([\w:-]+)>", text)))
    has_comment = "-->" in text
    text = text.replace("<![CDATA[", "").replace("]]>", "") if "<![CDATA[" in text else text

    def rewrite_tag(match: re.Match[str]) -> str:
        name, lower = match[1] or "", (match[1] or "").lower()
        attributes = match[2] or ""
        has_attributes = "=" in attributes or bool(_BOOLEAN_ATTRIBUTES.fullmatch(attributes))
        # `name` keeps its case on purpose: <Time Inc> is a company even in a text that has a </time> tag.
        if attributes.strip(" \t\n/") and not has_attributes and name not in closed_tags:
            return html.escape(match[0], quote=False)
        # <BR>, <P> and <HR> may be stock tickers, so they count as tags only in text that has a closing tag.
        # Any name counts as a known tag if it has attributes.
        is_known = name in HTML_TAGS or (closed_tags and name in ("BR", "P", "HR")) or attributes.strip()
        # Drop a hidden element's tag if it is never closed, or it would hide all the text that follows.
        if lower in _HIDDEN_TAGS and (
            attributes.endswith("/") or (has_attributes and lower not in closed_tags)
        ):
            return ""
        if (
            lower in closed_tags
            or (is_known and lower not in _HIDDEN_TAGS)
            or (has_comment and match[0] == "<!--")
        ):
            if lower == "body":
                return "<p>"
            # Only comments, hidden elements and separators affect the text. Other tags are dropped, since
            # unclosed ones could nest deeper than lxml can parse. A comment's name is "".
            return match[0] if lower in ("", *_HIDDEN_TAGS, *_SEPARATORS) else ""
        return html.escape(match[0], quote=False)

    if "<" not in (markup := _TAG.sub(rewrite_tag, _DECLARATION.sub("", text) if "<" in text else text)):
        return html.unescape(markup)
    root = lxml.html.document_fromstring(f"<body>{markup}", lxml.html.HTMLParser(huge_tree=True))
    etree.strip_elements(root, *_HIDDEN_TAGS, with_tail=False)
    for element in root.iter(*_SEPARATORS):
        if element.tag != "br":
            element.text = _SEPARATORS[element.tag] + (element.text or "")
        element.tail = _SEPARATORS[element.tag] + (element.tail or "")
    return str(root.text_content())


def without_headline(article: str, headline: str) -> str:
    """Removes a copy of the headline from the top of the article: a model would learn only to copy it.

    A first sentence that merely begins with the headline's words stays.
    """
    headline_words = _WORD.findall(headline.casefold())
    opening = list(itertools.islice(_WORD.finditer(article), len(headline_words)))
    if not headline_words or [match[0].casefold() for match in opening] != headline_words:
        return article
    # What separates the headline from the body, such as ". ", " - " or a line break.
    gap = re.compile(r"[^\w\s]*(?:\s+[-–—|:]+(?=\s))?\s+").match(article, opening[-1].end())
    if gap is None:
        return article
    rest = article[gap.end() :]
    starts_sentence = not rest[:1].islower() and not gap[0].startswith((",", ";"))
    is_on_own_line = "\n" in gap[0] and (starts_sentence or "\n\n" in gap[0])
    # Scrapers often join title and body with a dash or a space. After a mere space, a number or a weekday
    # continues the sentence, as in "Fed cuts interest rates Tuesday, officials said."
    is_joined = (
        len(opening) >= 4
        and starts_sentence
        and bool(
            gap[0].strip()
            or (
                article.startswith(headline)
                and not re.match(r"[$£€]?\d|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b(?!['’])", rest)
            )
        )
    )
    return rest if is_on_own_line or is_joined else article
