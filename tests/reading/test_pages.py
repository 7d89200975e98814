"""Saved web pages, and markup in cells."""

import pytest

from tests.reading.test_sources import read, read_location, table  # noqa: F401

# ruff: noqa: F811
TITLE = "Tram line opens"
FIRST, SECOND = (
    "The new tram line opened on Friday, after six years of work.",
    "Fares will fall in the spring.",
)
STORY = f"<h1>{TITLE}</h1><p>{FIRST}</p><p>{SECOND}</p>"
MENU = "<div>" + "<a href='/x'>Section</a> " * 9 + "</div>"
OTHER = "The swimming pool will stay shut until its roof is mended, the council said on Monday. " * 3


def page(body, start="<!DOCTYPE html>"):
    return f"{start}<html><head><title>{TITLE} | The Gazette</title></head><body>{body}</body></html>"


@pytest.mark.parametrize(
    "content",
    [
        page(f"{MENU}<article>{STORY}<aside>Buy now</aside></article><footer>Contact us</footer>"),
        page(f"{MENU}<div class='story'>{STORY}</div>"),
        page(f"<div class='story'>{STORY}</div><article><a href='/b'>Pool shuts for a year</a></article>"),
        page(f"<article>{STORY}</article><article><h2>Pool shuts</h2><p>{OTHER}</p></article>"),
        page(f"<header><h1>The Gazette</h1></header><article>{STORY}</article>"),
        page(f"<article>{STORY}</article>", "<!-- saved from <a> browser -->\n"),
        page(f"<script>{'go();' * 250_000}</script><article>{STORY}</article>"),
    ],
    ids=range(7),
)
def test_a_page_gives_its_own_story_and_headline(read, content):
    for (record,) in (read("a.html", content), read("a.csv", table([["text"], [content]]))):
        assert (record.headline, record.article) == (TITLE, f"{FIRST}\n\n{SECOND}")


def test_a_page_with_no_article_costs_only_itself_and_frames_are_no_articles(tmp_path):
    (tmp_path / "b_files").mkdir()
    (tmp_path / "a.html").write_text(page("<a href='/'><img src='a.png'></a>"))
    for name in ("b.html", "b_files/advert.html"):
        (tmp_path / name).write_text(page(f"<article>{STORY}</article>"))
    empty, story = read_location(tmp_path)
    assert "no article" in empty.reason and story.headline == TITLE


@pytest.mark.parametrize(
    "markup",
    [
        "<video controls muted>No video</video>",
        "<audio controls><source src='a.mp3'></audio>",
        "<video controls>",
        "<video src='a.mp4'/>",
        "<iframe allowfullscreen></iframe>",
        "<div some-flag></div>",
    ],
)
def test_tags_whose_attributes_have_no_value(read, markup):
    (record,) = read("a.csv", table([["text"], [f"<p>One <Time Inc>.</p>{markup}<p>Two.</p>"]]))
    assert record.article == "One <Time Inc>.\n\nTwo."
