"""The words that a text puts between quotation marks."""

import regex

# A single mark opens only before a word, and closes only after one and not inside one, as in "it's".
_QUOTED = regex.compile(
    r"""(?: ["“„] (?P<words>[^"“”„]+) (?:["”“]|$)
          | [«‹] (?P<words>[^«»‹›]+) (?:[»›]|$)
          | (?<![\p{L}\p{N}.]) ['‘‚] (?!\d0s|n['’])(?=\S) (?P<words>.+?)
            (?:(?<=\S)['’‘](?![\p{L}\p{N}])|$) )""",
    regex.VERBOSE | regex.DOTALL,
)
# In running text a plural's apostrophe is common, and a mark that is left open ends with its paragraph.
_PARAGRAPH = regex.compile(r"\n\s*\n")
_LONGEST = 1500


def quotations(text: str) -> list[str]:
    """A quotation that is never closed runs to the end of its paragraph."""
    return [match["words"][:_LONGEST] for part in _PARAGRAPH.split(text) for match in _QUOTED.finditer(part)]
