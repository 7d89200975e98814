"""Keeps a user's text from being read as markup or a formula."""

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
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) else text
