"""Keeps a user's text from being read as markup, a formula or a terminal's command."""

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
    """A plain negative number is no formula, and stays a number."""
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?(e-?[0-9]+)?", text):
        return text
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) else text


def from_spreadsheet(text: str) -> str:
    """Undoes `for_spreadsheet`."""
    return text[1:] if text and for_spreadsheet(text[1:]) == text else text


def for_terminal(text: str) -> str:
    """One line, without the control characters that would drive a terminal."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def without_controls(text: str) -> str:
    """A message whose lines stay, with the control characters of a file's or a variant's name spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: f"\\x{ord(control[0]):02x}", text)


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_controls(super().format(record))
