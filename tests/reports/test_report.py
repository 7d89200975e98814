import csv
import html.parser
import io
import pathlib
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure

from kh_jax.data.dataset import Dataset
from kh_jax.evaluation.evaluator import evaluate_model
from kh_jax.inference.saved_model import read_model
from kh_jax.metrics.rouge import Variant
from kh_jax.reports import plots
from kh_jax.reports.comparisons import ComparisonSpec
from kh_jax.reports.html_report import page
from kh_jax.reports.result_tables import result_tables
from kh_jax.reports.table_formats import Table, as_csv, as_latex, as_markdown, as_text
from kh_jax.training.logs import read_metrics

HOSTILE = "Peru <script>document.title='ran'</script> bans $x^$ <img src=http://127.0.0.1:9/x> fees"
NAME = "=A1 | <b>_x_</b> & 5%"


def result(system, score, each):
    scores = {
        f"{name}@{k}": score
        for name in ("rouge1", "rouge2", "rougeL", "distinct1", "distinct2")
        for k in (1, 3)
    }
    return {
        "system": system,
        "config": {"Training.steps": 5, "Features.source_prefix": system},
        "curves": {"loss": [(1, 2.0), (2, 1.0)], "learning_rate": [(1, 0.1)], "validation_loss": []},
        "scores": scores | {"rouge1": {}, "keyphrases": "tfidf"},
        "compared": "rouge1@3",
        "per_article": {"rouge1@3": each},
        "samples": [
            {"article": HOSTILE, "reference": HOSTILE, "outputs": [(HOSTILE, "bans"), ("x", HOSTILE)]}
        ],
        "attention": (HOSTILE, ["$a^$"], ["<b>"], [[1.0]]),
    }


RESULTS = [result("base", 10, [0, 10, 20]), result("base", 14, [4, 14, 24]), result(NAME, 20, [9, 21, 30])]
QUESTION = ComparisonSpec({NAME: "base"})


def hostile_page():
    failed = {"name": HOSTILE, "system": HOSTILE, "error": HOSTILE}
    return page(HOSTILE, HOSTILE, [*RESULTS, failed], result_tables(RESULTS, QUESTION))


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_tables_hold_means_spreads_and_tests_and_keep_names_as_text():
    (table,) = result_tables(RESULTS, QUESTION)
    base, other = csv.DictReader(io.StringIO(as_csv(table)))
    assert (base["Seeds"], base["ROUGE-1 K=3"], base["ROUGE-1 K=3 sd"]) == ("2", "12.00", "2.83")
    assert (other["System"], other["Difference"]) == ("'" + NAME, "8.00")
    # Over the articles alone p would be 0.005, but the baseline's two seeds lie 4 apart.
    assert 0.2 < float(other["p"]) < 0.3 and "both the articles and the seeds" in table.note
    assert r"| =A1 \| \<b\>\_x\_\</b\> \& 5% | 1 | 20.00 |" in as_markdown(table)
    assert r"\textless{}b\textgreater{}\_x\_" in as_latex(table) and r"\& 5\%" in as_latex(table)


def test_each_measure_heads_its_ks():
    (table,) = result_tables(RESULTS, QUESTION)
    upper, lower = table.tiers()
    assert upper[:3] == [("", 2), ("ROUGE-1", 2), ("ROUGE-2", 2)] and lower[1:4] == ["Seeds", "K=1", "K=3"]
    assert sum(span for _, span in upper) == len(lower) == len(table.rows[0])
    assert r"& \multicolumn{2}{c}{ROUGE-1} &" in as_latex(table)
    text = page("", "", [], [table])
    assert '<th colspan="2">ROUGE-1</th>' in text and "12.00 <small>± 2.83</small>" in text
    lines = as_text(table).splitlines()
    assert NAME in lines[3] and "\\" not in as_text(table) and len(set(map(len, lines[:4]))) == 1


def test_prefix_is_tested_against_the_baseline_by_the_figures_that_it_shows(trained_run, corpus):
    split = Dataset(corpus).split(["test"])
    found = evaluate_model(
        read_model(trained_run), split, 1, keyphrases="gold", variant=Variant(stem=True, limit_words=3)
    )
    results = [{"system": name, "scores": found.scores, **found.details} for name in ("model", "twin")]
    (table,) = result_tables(results, ComparisonSpec({"twin": "model"}))
    prefix, model, twin = csv.DictReader(io.StringIO(as_csv(table)))
    gap = float(prefix["ROUGE-1"]) - float(model["ROUGE-1"])
    assert abs(gap) > 1 and float(prefix["Difference"]) == pytest.approx(gap, abs=0.02)
    assert (prefix["System"], model["Difference"], twin["Difference"]) == ("PREFIX", "", "0.00")


def test_the_page_has_no_script_and_no_outside_resource():
    text = hostile_page()
    parsed = Parsed(text)
    assert "script" not in parsed.tags and HOSTILE in parsed.text and "<mark>bans</mark>" in text
    assert len(parsed.addresses) == 5 and all(address.startswith("data:") for address in parsed.addresses)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_a_headline_with_a_script_as_text(tmp_path):
    def rendered(text):
        (tmp_path / "page.html").write_text(text)
        quiet = [
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]
        command = [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            *quiet,
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        command += [
            f"--user-data-dir={tmp_path / 'profile'}",
            "--dump-dom",
            (tmp_path / "page.html").as_uri(),
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    assert "<title>ran</title>" in rendered(HOSTILE.split(" bans")[0])
    shown = rendered(hostile_page())
    assert "<title>ran</title>" not in shown and "script" not in Parsed(shown).tags
    assert "<td>Peru &lt;script&gt;document.title='ran'&lt;/script&gt; <mark>bans</mark>" in shown


def test_a_run_gets_a_report_and_no_other_file_is_overwritten(kh, trained_run, corpus, tmp_path):
    out = tmp_path / "report.html"
    for _ in range(2):
        kh("report", trained_run, "--data", corpus, "--out", out)
    text = out.read_text()
    assert all(f"<h2>{name}</h2>" in text for name in ("Headlines", "Training", "Samples", "Attention"))
    out.write_text("mine")
    assert "is not a report" in kh("report", trained_run, "--out", out, status=2).err
    assert "neither a run nor a sweep" in kh("report", corpus, status=2).err


def test_a_runs_report_has_each_stored_evaluation_and_outlives_damaged_logs(
    kh, trained_run, corpus, tmp_path
):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    kh("evaluate", run, "--data", corpus, "-k", 3)
    (limited,) = kh("evaluate", run, "--data", corpus, "-k", 1, "--limit-words", 2, "--json").rows
    (run / "evaluations" / "bad.json").write_text("{")
    with (run / "metrics.jsonl").open("a") as file:
        file.write("\0\0\n")
    tables = kh("report", run, "--tables", "md")
    assert "ROUGE-1 K=3" in tables.out and f"| 1 | {limited['rouge1']['recall']:.2f} |" in tables.out
    assert "bad.json is damaged" in tables.err
    (exported,) = read_model(run).history["evaluations"]
    assert "Officials said" not in str(exported) and "details" not in exported
    kh("report", run)
    shown = Parsed((run / "report.html").read_text()).text
    assert all(word in shown for word in ("LEAD", "PREFIX", "Samples", "Officials said")) and "`" not in shown
    assert [row["step"] for row in read_metrics(run) if "validation_loss" in row] == [75, 150, 225, 300]


def test_tables_tell_of_the_rows_that_they_lack(kh, tmp_path):
    sweep = shutil.copytree(pathlib.Path(__file__).parents[1] / "formats/1/sweep", tmp_path / "sweep")
    (lost,) = sweep.glob("results/whole-*")
    lost.unlink()
    assert lost.stem in kh("report", sweep, "--tables", "tex").err
    assert "takes no --out" in kh("report", sweep, "--tables", "tex", "--out", tmp_path / "x", status=2).err
    (sweep / "sweep.json").write_text('{"format_version": 1}')
    assert "is damaged" in kh("report", sweep, status=2).err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("count", "length"), [(13, 25), (8, 130), (39, 50), (39, 5)])
def test_a_legend_fits_and_leaves_room_for_the_plot(count, length):
    names = [f"{n}, Schedule.learning_rate=0.001, Training.steps=5" * 3 for n in range(count)]
    picture = plots.plot({name[:length]: ([0, 1], [0, 1]) for name in names}, "x", "y")
    figure = Figure(picture.size, layout="constrained")
    picture.draw(axes := figure.subplots())
    figure.draw_without_rendering()
    legend = (axes.get_legend() or figure.legends[0]).get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert axes.bbox.width > 4 * figure.dpi and axes.bbox.height > 3 * figure.dpi


def test_a_csv_header_is_never_a_formula_and_needs_no_rows():
    assert as_csv(Table("", "", ["=desk", "ROUGE-1"], [])) == "'=desk,ROUGE-1\n"
