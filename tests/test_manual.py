"""The manual's commands run, its links are real, and its reference is the code's."""

import argparse
import csv
import importlib
import pathlib
import re
import shlex
import shutil

import pytest

from docs import write_reference
from kh_jax.backbones import hub
from tests import toy

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line.removeprefix("$ ").partition(" | ")[0], comments=True)[1:]
        for line in lines
        if re.match(r"(\$ )?kh-jax ", line)
    ]


def write_inputs(folder):
    for name, count in (("news.csv", 120), ("new.csv", 2)):
        with open(folder / name, "w", newline="") as file:
            csv.writer(file).writerows(
                [("Title", "Text"), *((s["headline"], s["article"]) for s in toy.stories(count))]
            )
    with open(folder / "edits.csv", "w", newline="") as file:
        pairs = ((s["headline"], s["article"], "Traders expect a move") for s in toy.stories(120))
        csv.writer(file).writerows([("Title", "Text", "draft"), *pairs])
    with open(folder / "actualites.csv", "w", newline="") as file:
        text = "Le conseil de la ville va acheter {} bateaux pour le service du port, a déclaré le maire."
        csv.writer(file).writerows(
            [("Title", "Text"), *((f"{n} bateaux", text.format(n)) for n in range(2, 9))]
        )
    for name, end in (("ours", 5), ("theirs", 3), ("references", 9)):
        lines = (" ".join(story["headline"].split()[:end]) for story in toy.stories(9))
        (folder / f"{name}.txt").write_text("\n".join(lines))
    for page in PAGES:
        for name, text in re.findall(r"```(?:python|gin)\n# (\S+)\n(.*?)```", page.read_text(), re.DOTALL):
            (folder / name).write_text(text)
    (folder / "docs").symlink_to(ROOT / "docs")
    (folder / "demo").symlink_to(folder)


def fill_in_sheets():
    rows = list(csv.DictReader(pathlib.Path("sheet.csv").read_text("utf-8-sig").splitlines(keepends=True)))
    for rater in (1, 2):
        with open(f"rater{rater}.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"usable": "yes" if n % rater else "no"} for n, row in enumerate(rows))


@pytest.mark.slow
def test_the_manuals_commands_run(kh, tiny_bert, tiny_t5, tiny_checker, tmp_path, monkeypatch):
    """The tutorial first, then every page in its folder. Tiny models with random weights stand in for the
    downloads, a folder for the bucket, and runs are cut short. tests/launch has the launches."""
    find, bert = hub.find_file, shutil.copytree(tiny_bert, tmp_path / "bert")
    (bert / "config.json").write_text((bert / "config.json").read_text().replace(": 128", ": 512"))

    def stand_in(name, file):
        if not pathlib.Path(name).is_dir():
            name = tiny_t5 if "t5" in name else tiny_checker if "nli" in name else str(bert)
        return find(name, file)

    monkeypatch.setattr(hub, "find_file", stand_in)
    monkeypatch.setattr("kh_jax.training.pretrained_weights.read_weights", lambda *_: ())
    # The stand-in passes nothing, so there is no threshold unless a command gives one.
    monkeypatch.setattr("kh_jax.decoding.settings.Decoding.threshold", property(lambda d: d.min_support or 0))
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    brief = ["--gin", "Training.length_buckets=1"]
    # A sweep's rows are processes of their own, which the patches do not reach.
    rows = [f"Backbone.name='{bert}'", "Backbone.pretrained=False", "Training.steps=2"]
    rows += ["Sweep.k=2", "Sweep.seeds=[0]"]
    more = {
        "train": [*brief, "--steps", "2"],
        "fit": ["--steps", "2"],
        "pairs": ["--min-support", "0.2", "-k", "1", "--beam", "3"],
        "benchmark": brief,
        "sweep": [*brief, *(word for binding in rows for word in ("--gin", binding))],
    }
    printed, tutorial = {}, ROOT / "docs" / "tutorial.md"
    for page in dict.fromkeys([tutorial, *PAGES]):
        for name, *rest in commands(page):
            if name == "launch":
                continue
            if rest[0] == "score":
                fill_in_sheets()
            rest = [word.removeprefix("gs://").removeprefix("s3://") for word in rest]
            printed[page.name, name, rest[0]] = kh(name, *rest, *more.get(name, ())).out
        for code in blocks(page, "python"):
            if not code.startswith("#"):
                *before, last = code.strip().splitlines()
                names = {"articles": [story["article"] for story in toy.stories(2)]}
                exec("\n".join(before), names)
                printed[page.name, "python"] = [len(each) for each in eval(last, names)]
    assert printed["tutorial.md", "generate", "model"].count("  3. ") == 2
    assert "  3. " in printed["README.md", "generate", "demo/run"]
    assert "AddFuse+KEY" in printed["README.md", "sweep", "fusion.gin"]
    assert (printed["tutorial.md", "python"], printed["generating.md", "python"]) == ([3, 3], [1])


def test_the_reference_is_current():
    for file, text in write_reference.pages().items():
        assert file.read_text() == text, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"kh_jax.cli.{name}").add_arguments(parser)
        parser.parse_args(arguments)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], target
