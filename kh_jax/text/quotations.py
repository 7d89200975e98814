"""Finds the text between quotation marks."""

import regex

# Matches "this", «this» or 'this'. A single quotation mark opens only before a word (but not in '90s or 'n')
# and closes only after a word, so the apostrophe in "it's" does neither.
_QUOTED = regex.compile(
    r"""(?: ["“„] (?P<words>[^"“”„]+) (?:["”“]|$)
          | [«‹] (?P<words>[^«»‹›]+) (?:[»›]|$)
          | (?<![\p{L}\p{N}.]) ['‘‚] (?!\d0s|n['’])(?=\S) (?P<words>.+?)
            (?:(?<=\S)['’‘](?![\p{L}\p{N}])|$) )""",
    regex.VERBOSE | regex.DOTALL,
)
# Paragraphs are searched one by one, so that an unclosed mark or a stray apostrophe affects only its own.
_PARAGRAPH = regex.compile(r"\n\s*\n")
_MAX_CHARACTERS = 1500


def quotations(text: str) -> list[str]:
    """Returns the text of each quotation. One that is never closed runs to the end of its paragraph."""
    return [
        match["words"][:_MAX_CHARACTERS]
        for part in _PARAGRAPH.split(text)
        for match in _QUOTED.finditer(part)
    ]
