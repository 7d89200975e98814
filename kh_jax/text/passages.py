"""What a model reads of an article that is longer than its source.

The card of a transformers export holds this function's source, so it may use nothing but `bisect` and `re`.
Its rule for the end of a sentence is rough, which only moves the passage a little.
"""

import bisect
import re
from collections.abc import Callable


def lead_and_passage(article: str, keyphrase: str, room: int, count: Callable[[str], int]) -> str:
    """The article's opening, and then its text from a little before the keyphrase on. The caller cuts that at
    `room` tokens, which `count` counts. If the keyphrase's sentence is read anyway, it is the article."""
    words = r"\s+".join(map(re.escape, keyphrase.split()))
    # Chinese and Japanese have no spaces between words.
    is_letter = re.compile(r"[^\W\u3040-\u9fff]").match
    whole = (
        match
        for flags in (0, re.IGNORECASE)  # The same capitals come first, since "WHO" is not "who".
        for match in re.finditer(words, article, flags)
        if not (match.start() and is_letter(article, match.start() - 1))
        and not is_letter(article, match.end())
    )
    if not words or not (found := next(whole, None)):
        return article

    def fits(start: int, end: int, most: int) -> bool:
        return end - start <= 16 * most and count(" ".join(article[start:end].split())) <= most

    sentence_end = r"(?:(?<=[^\WA-Z]{3})|(?<=[%)\"”’]))[.!?][\"”’]?\s+|[。！？]|\n\s*\n|(?<=[.!?\"”])\n"
    sentences = [0]
    for stop in re.finditer(sentence_end, article):
        sentences.append(stop.end())
        if stop.end() >= found.end():
            break
    else:
        sentences.append(len(article))
    end = sentences[-1]
    if fits(0, end, room):
        return article
    spaces = [0, *(gap.end() for gap in re.finditer(r"\s+", article[: found.start()]))]

    def last_end(places: list[int], most: int) -> int:
        return places[max(0, bisect.bisect(places, False, key=lambda at: not fits(0, at, most)) - 1)]

    def first_start(places: list[int], end: int, most: int) -> int | None:
        places = [place for place in places if place <= found.start()]
        first = bisect.bisect(places, False, key=lambda at: fits(at, end, most))
        return places[first] if first < len(places) else None

    lead_end = last_end(sentences, room // 2) or last_end(spaces, room // 2)
    lead = article[:lead_end].rstrip() + " ... "
    left = room - count(" ".join(lead.split()))
    starts = (
        first_start(sentences, end, 2 * left // 3),  # Whole sentences, with room for what follows.
        first_start(sentences[: bisect.bisect(sentences, found.start())][-1:], found.end(), left),
        first_start(spaces, found.end(), left // 2),
    )
    start = next((start for start in starts if start is not None), found.start())
    return article if start <= lead_end else lead + article[start:]
