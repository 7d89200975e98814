"""A flipped byte in anything stored is refused by name, or repaired."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import safetensors.numpy

import kh_jax
from kh_jax.corpus.store import Corpus
from kh_jax.inference.saved_model import read_model
from kh_jax.storage import checksums
from tests import toy


def each_flipped(folder, pattern="*"):
    """Yields each file while a byte in its middle is wrong."""
    files = [file for file in sorted(folder.rglob(pattern)) if file.is_file() and file.stat().st_size]
    assert files
    for file in files:
        data = file.read_bytes()
        file.write_bytes(
            data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]
        )
        yield file
        if file.exists():
            file.write_bytes(data)


def test_an_export(kh, corpus, trained_run, tiny_checker, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    config = run / "config.gin"
    config.write_text(f"{config.read_text()}\nDecoding.check = True\nDecoding.checker = {tiny_checker!r}\n")
    kh("export", run, "--out", tmp_path / "model")
    articles = toy.write_jsonl(tmp_path / "a.jsonl", toy.stories(1))
    for file in each_flipped(tmp_path / "model"):
        if file.name != "README.md":
            # Only evaluation reads the digest of the training articles.
            command, *rest = (
                ["evaluate", "--data", corpus] if "trained" in file.name else ["generate", articles]
            )
            error = kh(command, tmp_path / "model", *rest, status=2).err
            assert file.name in error and str(file.parent) in error


def test_a_corpus(kh, corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    for file in each_flipped(copy):
        assert file.name in kh("show", copy, status=2).err
    (copy / checksums.FILE).unlink()
    assert len(Corpus.open(copy).records("train")[:]) == 48


def test_a_run(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    whole = read_model(run).weights
    for name in ("run.json", "tokenizer.json", "idf.bin"):
        for _ in each_flipped(run, name):
            with pytest.raises(kh_jax.UserError, match=name):
                read_model(run)
    refused = 0
    for _ in each_flipped(run / "checkpoints/300/weights"):
        try:
            np.testing.assert_equal(read_model(run).weights, whole)
        except kh_jax.UserError as error:
            refused += "Step 300" in str(error)
    assert refused


def test_weights_that_are_not_finite_are_called_that(kh, trained_run, tmp_path):
    kh("export", trained_run, "--out", tmp_path)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    safetensors.numpy.save_file(weights | {"gate_bias": np.float32([np.nan])}, tmp_path / "model.safetensors")
    (tmp_path / checksums.FILE).unlink()
    with pytest.raises(kh_jax.UserError, match="not finite: gate_bias"):
        kh_jax.load(tmp_path)


@pytest.mark.parametrize("out", [".", "link", "dangling"])
def test_out_may_be_the_current_folder_or_a_link(kh, trained_run, tmp_path, monkeypatch, out):
    (here := tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to(here)
    (tmp_path / "dangling").symlink_to(tmp_path / "new")
    monkeypatch.chdir(here if out == "." else tmp_path)
    kh("export", trained_run, "--out", out)
    assert "export.json" in os.listdir(out) and not list(tmp_path.rglob("*.partial"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "dangling").is_symlink()


def test_a_place_that_cannot_be_written_is_refused_first(kh, corpus, tmp_path):
    (file := tmp_path / "a\x1b[31m.txt").write_text("Text.")
    for command in (["prepare", file], ["export", "absent"], ["train", "models/base", "--data", corpus]):
        error = kh(*command, "--out", file / "below", status=2).err
        assert "a\\x1b[31m.txt is not a folder" in error and "\x1b" not in error and "Reading" not in error


@pytest.mark.slow
def test_sigterm_leaves_no_part_and_no_child(tmp_path):
    rows = [
        story | {"article": f"{story['article']} Copy {n}."} for n in range(160) for story in toy.stories(192)
    ]
    command = [
        sys.executable,
        "-m",
        "kh_jax",
        "prepare",
        toy.write_jsonl(tmp_path / "a.jsonl", rows),
        "--out",
        tmp_path / "c",
    ]
    with subprocess.Popen(command) as job:
        while len(children := psutil.Process(job.pid).children(True)) < 3:
            assert job.poll() is None
            time.sleep(0.05)
        time.sleep(1)
        job.send_signal(signal.SIGTERM)
    assert job.returncode == 143 and os.listdir(tmp_path) == ["a.jsonl"]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 20)[1])
