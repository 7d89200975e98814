import json

import pytest

from kh_jax.errors import UserError
from kh_jax.text.languages import language_code, stem
from kh_jax.text.sentences import split_sentences
from tests import toy

FRENCH = [
    {
        "headline": f"Le maire de {town} ferme {thing}",
        "article": f"M. Brun, le maire de {town}, ferme {thing} dans les {days} jours. Il y a déjà pensé.",
    }
    for town in ("Lindvik", "Dalby", "Évran", "Orsa")
    for days, thing in enumerate(("la piscine", "le marché", "la gare", "le théâtre", "la plage"), 2)
]


@pytest.mark.parametrize("name", ["fr", "FR", "fr-CA", "fra", "French"])
def test_a_language_goes_by_its_code_or_name(name):
    assert language_code(name) == "fr"


def test_an_unknown_language_is_named():
    with pytest.raises(UserError, match="no language 'Frensh'"):
        language_code("Frensh")


def test_sentences_and_stems_follow_the_language():
    text = "Das gilt z. B. am 3. Mai in Dalby. Danach nicht."
    assert split_sentences(text, "de") == ["Das gilt z. B. am 3. Mai in Dalby.", "Danach nicht."]
    assert stem("fermées", "fr") == stem("fermer", "fr")


def test_french_runs_from_prepare_to_generate(kh, tiny, tmp_path):
    news, corpus, run = toy.write_jsonl(tmp_path / "fr.jsonl", FRENCH), tmp_path / "corpus", tmp_path / "run"
    kh("prepare", news, "--out", corpus, "--language", "fr", "--validation-size", 2, "--test-size", 0)
    assert json.loads((corpus / "corpus.json").read_text())["language"] == "fr"
    kh("train", "models/add_fuse_key", *tiny, "--data", corpus, "--out", run, "--steps", 150)
    one = toy.write_jsonl(tmp_path / "one.jsonl", FRENCH[13:14])
    limits = "--require-keyphrase", "--max-words", 8, "--json"
    (row,) = kh("generate", run, one, "--keyphrase", "théâtre", "-k", 1, *limits).rows
    assert row["headlines"][0]["text"].startswith("Le maire") and "théâtre" in row["headlines"][0]["text"]

    def ends(*arguments):
        phrases = json.dumps(kh("keyphrases", one, "--json", "-k", 20, *arguments).rows[0]["keyphrases"])
        return {phrase.split()[end] for phrase in json.loads(phrases) for end in (0, -1)}

    assert {"le", "de", "dans", "les"} & ends()
    assert not {"le", "de", "dans", "les"} & (ends("--language", "fr") | ends("--run", run))


def test_a_script_that_the_tokenizer_lacks_is_refused_with_a_way_out(kh, tiny, trained_run, tmp_path):
    rows = [{"headline": "ሰላም ለዓለም", "article": f"ዛሬ በከተማው {n} ሰዎች ስለ ሰላም ለዓለም ተናገሩ።"} for n in range(6)]
    news = toy.write_jsonl(tmp_path / "am.jsonl", rows)
    kh("prepare", news, "--out", tmp_path / "corpus")
    result = kh(
        "train", "models/base", *tiny, "--data", tmp_path / "corpus", "--out", tmp_path / "run", status=2
    )
    assert "The tokenizer of" in result.err and "xlm-roberta-base" in result.err
    assert "xlm-roberta-base" in kh("generate", trained_run, news, "--json").rows[0]["error"]
