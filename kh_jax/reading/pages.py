"""The headline and article of a saved web page, found by trafilatura."""

import re
import warnings
from typing import Any

from kh_jax.text.words import fold, words

# `<!DOCTYPE html`, `<html`, `<head` or `<body`, after any comments and XML declaration.
PAGE_START = re.compile(
    r"\ufeff?\s*(?:(?:<!--.*?-->|<\?[^>]*>)\s*)*+<(?:!doctype\s+html|html|head|body)\b", re.I | re.S
)
# Editors and parsers wrap any fragment in <html>. Only text with one of these tags is treated as a web page.
_PAGE_ELEMENTS = re.compile(r"<(?:a|h1|article|main|nav|aside|header|footer|form)[\s>]", re.I)
# XPath for further stories on the page: an <article> that opens with a heading and follows the main one.
_NEXT_STORIES = (
    "//article[preceding::article[.//h1 and .//p]]"
    "[(.//text()[normalize-space()])[1][ancestor::h1 or ancestor::h2 or ancestor::h3]]"
)


def is_page(text: str) -> bool:
    return bool(PAGE_START.match(text) and _PAGE_ELEMENTS.search(text))


def read_page(page: str) -> tuple[str, str]:
    """Returns the headline and the article. Either is empty if the page has none."""
    with warnings.catch_warnings(action="ignore"):  # The warnings concern its downloader, which is unused.
        import trafilatura
    from trafilatura.settings import Extractor

    if (tree := trafilatura.load_html(page)) is None:
        return "", ""
    headings = [" ".join(heading.text_content().split()) for heading in tree.iter("h1")]
    title = trafilatura.extract_metadata(tree, extensive=False).title or ""
    # The <title> often includes the site's name, and an <h1> may be a logo. So look for an <h1> whose text
    # is part of the title.
    title_headings = [heading for heading in headings if _folded_words(heading) in _folded_words(title)]
    headline = max(title_headings, key=len, default="")
    if 2 * len(headline) < len(title):
        headline = title if headings else ""
    options = Extractor(output_format="python", comments=False)
    options.min_extracted_size = 1  # Otherwise a short article is padded with other text of the page.
    document: Any = trafilatura.bare_extraction(tree, options=options, prune_xpath=_NEXT_STORIES)
    lines = (document.text or "").splitlines() if document else []
    titles = {_folded_words(text) for text in (title, *headings[:1], *title_headings)}
    return headline, "\n\n".join(line for line in lines if _folded_words(line) not in titles)


def _folded_words(text: str) -> str:
    return " ".join(words(fold(text)))
