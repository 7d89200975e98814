"""The headline and article of a saved web page, found by trafilatura."""

import re
import warnings
from typing import Any

from kh_jax.text.words import fold, words

PAGE_START = re.compile(
    r"\ufeff?\s*(?:(?:<!--.*?-->|<\?[^>]*>)\s*)*+<(?:!doctype\s+html|html|head|body)\b", re.I | re.S
)
# Without these there is nothing to tell from the article: editors and parsers wrap any fragment in <html>.
_FURNITURE = re.compile(r"<(?:a|h1|article|main|nav|aside|header|footer|form)[\s>]", re.I)
# An article that opens with its own heading, after the one that has the page's heading and text.
_NEXT_STORIES = (
    "//article[preceding::article[.//h1 and .//p]]"
    "[(.//text()[normalize-space()])[1][ancestor::h1 or ancestor::h2 or ancestor::h3]]"
)


def is_page(text: str) -> bool:
    return bool(PAGE_START.match(text) and _FURNITURE.search(text))


def read_page(page: str) -> tuple[str, str]:
    """Returns the headline and the article. Either is empty if the page has none."""
    with warnings.catch_warnings(action="ignore"):  # Of its downloader, which is never used.
        import trafilatura
    from trafilatura.metadata import extract_metadata
    from trafilatura.settings import Extractor

    if (tree := trafilatura.load_html(page)) is None:
        return "", ""
    headings = [" ".join(heading.text_content().split()) for heading in tree.iter("h1")]
    title = extract_metadata(tree, extensive=False).title or ""
    # A title often has the site's name too, and a logo may be a heading.
    named = [heading for heading in headings if _letters(heading) in _letters(title)]
    headline = max(named, key=len, default="")
    if 2 * len(headline) < len(title):
        headline = title if headings else ""
    options = Extractor(output_format="python", comments=False)
    options.min_extracted_size = 1  # Or a brief would be padded with whatever else the page holds.
    document: Any = trafilatura.bare_extraction(tree, options=options, prune_xpath=_NEXT_STORIES)
    lines = (document.text or "").splitlines() if document else []
    titles = {_letters(each) for each in (title, *headings[:1], *named)}
    return headline, "\n\n".join(line for line in lines if _letters(line) not in titles)


def _letters(text: str) -> str:
    return " ".join(words(fold(text)))
