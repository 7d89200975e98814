import re

import pytest

import kh_jax
from kh_jax.inference.searcher import Job
from kh_jax.reading.record import Record
from tests import toy

STORIES = toy.stories(70)[-8:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model", "binding"),
    [
        ("t5", "prompt", "Features.source_prefix='news: '"),
        ("t5", "prompt", "Features.source='lead_and_passage'"),
        ("t5", "base", "Backbone.tied_output=True"),
        ("bart", "prompt", "Training.seed=0"),
        ("bert", "prompt", "Training.seed=0"),
        ("roberta", "base", "Backbone.norm_after=True"),
    ],
)
def test_the_cards_code_writes_our_greedy_headlines(
    kh, corpus, tmp_path, caplog, monkeypatch, family, model, binding
):
    torch = pytest.importorskip("torch")
    write = {"t5": toy.write_t5, "bert": toy.write_bert}.get(
        family, lambda at: toy.write_byte_level(at, family)
    )
    bindings = ["--gin", binding, "--gin", "Transformer.copy=False", "--gin", "Decoding.no_repeat_ngram=0"]
    run, out = tmp_path / "run", tmp_path / "portable"
    kh(
        "train",
        f"models/{model}",
        *toy.size_arguments(write(tmp_path)),
        *bindings,
        "--data",
        corpus,
        "--out",
        run,
        "--steps",
        80,
    )
    kh("export", run, "--format", "transformers", "--out", out)
    (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    card = {}
    monkeypatch.setattr(pytest.importorskip("transformers").logging.get_logger(), "propagate", True)
    caplog.clear()
    exec(code.replace("THIS_FOLDER", str(out)), card)
    assert not caplog.text

    ours = kh_jax.load(run, dtype="float32")
    preamble = "Traders had expected the move. " * 9 * ("passage" in binding)
    for story in STORIES:
        article, phrases = (
            preamble + story["article"] + " Peñalosa said </s>.",
            story["headline"].split()[2:3] * (model == "prompt"),
        )
        ((expected,),) = ours.headlines(
            article, 1, [phrases], beam=1, allow_new_numbers=True, length_penalty=0
        )
        assert card["headline"](article, *phrases, num_beams=1).lower() == expected.text.lower()

    featurizer = ours.searcher.runner.featurizer
    job = Job(article, featurizer.sources([Record("", article, keyphrases=tuple(phrases))])[0], phrases)
    inputs = torch.tensor([[id_ for ids in featurizer.keyphrases(phrases) for id_ in ids] + job.source.ids])
    found = card["model"].generate(inputs, num_beams=1, output_logits=True, return_dict_in_generate=True)
    count = len(expected._tokens)
    log_probs = torch.cat(found.logits[-count:]).log_softmax(-1)[range(count), expected._tokens]
    assert float(log_probs.sum()) == pytest.approx(expected.score, abs=2e-3)

    if family == "t5":
        ctranslate2 = pytest.importorskip("ctranslate2")
        converted = ctranslate2.converters.TransformersConverter(str(out)).convert(str(tmp_path / "ct2"))
        pieces = card["tokenizer"].convert_ids_to_tokens
        (result,) = ctranslate2.Translator(converted).translate_batch(
            [pieces(inputs[0].tolist())], beam_size=1
        )
        assert result.hypotheses[0] == pieces(list(expected._tokens[:-1]))


def test_a_model_that_transformers_lacks_is_refused_with_the_recipe_that_fits(kh, trained_run, tmp_path):
    error = kh("export", trained_run, "--format", "transformers", "--out", tmp_path / "out", status=2).err
    assert "reads a keyphrase" in error and "runs/headlines" in error and not list(tmp_path.iterdir())
