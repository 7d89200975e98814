"""Failures around a command: a full disk, a closed pipe, the network, a damaged cache, an untrusted file."""

import errno
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import zipfile

import openpyxl
import pytest

from kh_jax import storage
from kh_jax.training.loop import Loop
from tests import toy

KH = [sys.executable, "-m", "kh_jax"]


@pytest.fixture
def articles(tmp_path):
    return toy.write_jsonl(tmp_path / "articles.jsonl", toy.stories(150) * 20)


def test_a_closed_pipe_ends_quietly_and_a_full_one_is_named(articles):
    with subprocess.Popen([*KH, "show", articles], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as show:
        assert json.loads(show.stdout.readline())["id"] == "s0"
        show.stdout.close()
        assert (show.stderr.read(), show.wait()) == (b"", 141)
    with open("/dev/full", "w") as full:
        result = subprocess.run([*KH, "show", articles], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "kh-jax: error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(OSError(errno.ENOSPC, "No space left"), 2, "No space"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_write_that_breaks_off_leaves_no_part_and_spoils_nothing(
    kh, trained_run, tmp_path, monkeypatch, fault, status, message
):
    kept = tmp_path / "rates.png"
    kept.write_text("earlier")
    write = pathlib.Path.write_bytes

    def half(file, data):
        write(file, data[: len(data) // 2])
        raise fault

    monkeypatch.setattr(pathlib.Path, "write_bytes", half)
    assert message in kh("export", trained_run, "--out", tmp_path / "model", status=status).err
    assert message in kh("schedule", "schedules/bert", "--steps", 9, "--plot", kept, status=status).err
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "earlier"


def test_ctrl_c_saves_and_a_spoilt_token_cache_is_made_again(kh, corpus, tiny, tmp_path, monkeypatch):
    command, read = (
        ["train", "models/base", *tiny, "--data", corpus, "--out", tmp_path, "--steps", 8],
        Loop._read,
    )

    def interrupt(loop, pending):
        if pending.step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return read(loop, pending)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_read", interrupt)
        assert "Saved at step 5 of 8" in kh(*command, status=130).err
    for file in storage.cache_folder("tokens").glob("*/" + "?" * 64):
        file.unlink()
    stderr = kh(*command).err
    assert "Tokenising" in stderr and "Resuming after step 5" in stderr


def test_a_missing_model_or_network_is_named_and_leaves_no_run(kh, corpus, tmp_path, monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("Name or service not known")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    for name, message, status in (
        ("./absent", "does not exist", 2),
        ("not a name", "Check the name", 2),
        ("example/absent", "Check the name, the network", 69),
    ):
        places = ["--data", corpus, "--out", tmp_path / "run"]
        assert (
            message
            in kh("train", "models/base", "--gin", f"Backbone.name={name!r}", *places, status=status).err
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"), [(["-k", 51], "between 1 and 50"), (["--beam", 129], "between 1 and 128")]
)
def test_k_and_the_beam_have_limits(kh, trained_run, articles, flags, message):
    assert message in kh("generate", trained_run, articles, *flags, status=2).err


def test_a_workbook_cannot_read_another_file(kh, tmp_path):
    secret, plain, rigged = tmp_path / "secret.txt", tmp_path / "plain.xlsx", tmp_path / "rigged.xlsx"
    secret.write_text("swordfish")
    book = openpyxl.Workbook()
    for row in (["headline", "article"], ["A headline", "PLACE"]):
        book.active.append(row)
    book.save(plain)
    declaration = f'<!DOCTYPE x [<!ENTITY outside SYSTEM "{secret.as_uri()}">]>'.encode()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(rigged, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(
                name, declaration + data.replace(b"PLACE", b"&outside;") if b"PLACE" in data else data
            )
    result = kh("show", rigged, status=2)
    assert "rigged.xlsx" in result.err and "swordfish" not in result.out + result.err


def test_an_export_cannot_name_code_to_run(kh, articles, tmp_path):
    model = shutil.copytree(
        pathlib.Path(__file__).parents[1] / "formats" / "1" / "export", tmp_path / "model"
    )
    manifest = json.loads((model / "export.json").read_text())
    manifest["config"]["Config.model"] = "subprocess.Popen"
    (model / "export.json").write_text(json.dumps(manifest))
    assert "There is no model 'subprocess.Popen'" in kh("generate", model, articles, status=2).err
