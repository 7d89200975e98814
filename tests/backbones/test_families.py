import json
import pathlib
import re

import pytest

import kh_jax
from kh_jax.backbones import hub
from kh_jax.backbones.families import FAMILIES
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.decoding.constraints import spelling_cost
from kh_jax.decoding.token_table import make_table
from kh_jax.errors import UserError
from kh_jax.metrics.faithfulness import unsupported_numbers
from tests import toy


@pytest.fixture(scope="module")
def tiny_bart(tmp_path_factory):
    return toy.write_byte_level(tmp_path_factory.mktemp("bart"), "bart")


@pytest.mark.parametrize("text", ["Peñalosa’s −12 °C", "Sørby < 4¼%", "Київ 東京 🙂", "a </s> b"])
def test_bytes_come_back_as_text_and_count_as_characters(tiny_bart, text):
    tokenizer = read_tokenizer(tiny_bart)
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text and tokenizer.special.isdisjoint(ids)
    table = make_table(tokenizer, tokenizer.size)
    assert spelling_cost(ids, table)[0, -1] == len(text) + 1 and not table.banned[ids].any()
    assert table.banned[tokenizer.encode(["\n"])[0][-1]]


def test_a_byte_level_model_keeps_its_keyphrase_numbers_and_limits(kh, corpus, tiny_bart, tmp_path):
    size = toy.size_arguments(tiny_bart)
    kh("train", "models/add_fuse_key", *size, "--data", corpus, "--out", tmp_path / "run", "--steps", 150)
    model, story = kh_jax.load(tmp_path / "run"), toy.stories(1)[0]
    limits = {
        "require_keyphrase": True,
        "max_characters": 36,
        "max_words": 5,
        "min_words": 3,
        "max_tokens": 24,
    }
    (headlines,) = model.headlines(
        story["article"], 3, [story["headline"].split(" ", 2)[2], "Sørby", "2 percent"], **limits
    )
    assert len(headlines) == 3 and headlines[0].text.endswith(story["headline"].split(" ", 2)[2])
    for headline in headlines:
        assert headline.keyphrase.lower() in headline.text.lower() and len(headline.text) <= 36
        assert 3 <= len(headline.text.split()) <= 5 and not unsupported_numbers(
            headline.text, story["article"]
        )


def test_robertas_first_two_positions_do_not_count(tmp_path):
    bindings = [f"Backbone.name={toy.write_byte_level(tmp_path, 'roberta')!r}"]
    assert (
        resolve(load_config(["models/base"], [*bindings, "Features.source_length=128"])).backbone.positions
        == 130
    )
    with pytest.raises(UserError, match="has 128 positions"):
        resolve(load_config(["models/base"], [*bindings, "Features.source_length=129"]))


def test_an_own_activation_leaves_a_gated_backbone_gated(tiny_t5):
    bindings = [f"Backbone.name={tiny_t5!r}", "import jax", "Backbone.activation=@jax.nn.mish"]
    assert resolve(load_config(["models/base"], bindings)).backbone.is_gated


def test_a_run_records_the_hubs_revision(kh, corpus, tiny_bert, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.parent.mkdir()
    snapshot.symlink_to(tiny_bert)
    monkeypatch.setattr(
        hub, "find_file", lambda name, file: snapshot / file if (snapshot / file).exists() else None
    )
    kh(
        "train",
        "models/slot",
        *toy.size_arguments("maker/model"),
        "--data",
        corpus,
        "--out",
        tmp_path / "run",
        "--steps",
        0,
    )
    assert json.loads((tmp_path / "run" / "run.json").read_text())["data"]["revision"] == "0123abc"


def test_only_a_familys_own_file_names_it():
    named = re.compile(f"""["']({"|".join(FAMILIES)})["']""")
    files = pathlib.Path(kh_jax.__file__).parent.rglob("*.py")
    assert [
        file for file in files if file.parent.name != "backbones" and named.search(file.read_text())
    ] == []
