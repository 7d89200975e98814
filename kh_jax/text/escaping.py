"""Escapes a user's text, so that it is not read as markup, a spreadsheet formula or a terminal command."""

import logging
import re

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
}


def for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", " ".join(text.split()))


def for_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def for_spreadsheet(text: str) -> str:
    """Puts an apostrophe before text that would be read as a formula. A negative number is left alone.

    A formula that has apostrophes before it gets one more, so that `from_spreadsheet` can restore it.
    """
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?(e-?[0-9]+)?", text):
        return text
    return "'" + text if re.match(r"['\s]*[-=+@＝＋－＠]", text) else text


def from_spreadsheet(text: str) -> str:
    """Undoes `for_spreadsheet`."""
    return text[1:] if text and for_spreadsheet(text[1:]) == text else text


def for_terminal(text: str) -> str:
    """Returns the text as one line, without the control characters that a terminal would interpret."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def escape_controls(text: str) -> str:
    """Writes control characters as escapes such as \\x1b, except for tabs and line feeds.

    It is for messages that quote a name from the user, such as that of a file or a sweep's variant.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: f"\\x{ord(control[0]):02x}", text)


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))
