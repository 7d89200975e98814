"""`make test-gpu` and `make benchmark-gpu`, as far as a CPU can try them."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
ABSENT = """anyascii array_record bm25s chardet dateparser duckdb ftfy gin grain loky pycld2 pycountry rensa
sentencex seqio snowballstemmer stopwordsiso sumy tensorboardX tensorflow tensorflow_datasets textblob"""


@pytest.fixture
def bare(tmp_path):
    """The variables of a machine with no network, and none of the libraries that read data and configs."""
    for name in ABSENT.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}


def test_the_device_tests_import_on_a_bare_machine(bare):
    words = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir", "tests/gpu", "--collect-only"]
    done = subprocess.run(words, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert done.returncode == 0 and "test_it_learns" in done.stdout, done.stdout


@pytest.mark.slow
def test_a_device_test_that_decodes_passes_on_a_bare_machine(bare):
    words = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir", "tests/gpu", "-k", "search"]
    done = subprocess.run(words, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout


@pytest.mark.slow
def test_the_benchmark_runs_on_a_bare_machine(bare):
    words = [sys.executable, "benchmarks/speed_gpu.py", "--small", "train-bert_base", "generate-bert_base"]
    done = subprocess.run(words, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("times the fastest peer") == 3
