"""The README's commands run as written, and the docs' commands and links are real."""

import argparse
import csv
import importlib
import pathlib
import re
import shlex

import pytest

from kh_jax.backbones import hub
from tests import toy

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line.removeprefix("$ "), comments=True)[1:]
        for line in lines
        if re.match(r"(\$ )?kh-jax ", line)
    ]


@pytest.mark.slow
def test_the_readmes_commands_run(kh, tiny_bert, tiny_t5, tiny_checker, tmp_path, monkeypatch):
    """Tiny models with random weights stand in for the downloads, and `run` for the demo's."""
    find = hub.find_file

    def stand_in(name, file):
        if not pathlib.Path(name).is_dir():
            name = tiny_t5 if "t5" in name else tiny_checker if "nli" in name else tiny_bert
        return find(name, file)

    monkeypatch.setattr(hub, "find_file", stand_in)
    monkeypatch.setattr("kh_jax.training.given_weights.read_weights", lambda *_: ())
    monkeypatch.chdir(tmp_path)
    for name, count in (("news.csv", 120), ("new.csv", 2)):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(
                [("Title", "Text"), *((s["headline"], s["article"]) for s in toy.stories(count))]
            )
    pathlib.Path("docs").symlink_to(ROOT / "docs")
    pathlib.Path("demo").symlink_to(tmp_path)

    printed = {tuple(command[:2]): kh(*command).out for command in commands(PAGES[0])}
    assert printed["generate", "model"].count("  3. ") == 2 and "  3. " in printed["generate", "demo/run"]
    (code,) = blocks(PAGES[0], "python")
    *before, last = code.strip().splitlines()
    names = {"articles": [story["article"] for story in toy.stories(2)]}
    exec("\n".join(before), names)
    assert [len(each) for each in eval(last, names)] == [3, 3]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"kh_jax.cli.{name}").add_arguments(parser)
        piped = next((n for n, word in enumerate(arguments) if word in ("|", ">")), None)
        parser.parse_args([word for word in arguments[:piped] if word != "..."])
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], target
