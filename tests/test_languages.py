import json

import pytest

import kh_jax
from kh_jax.config.sweep_plan import load_sweep
from kh_jax.errors import UserError
from kh_jax.evaluation.scoring import score_headlines
from kh_jax.keyphrases.derive import from_headline
from kh_jax.metrics.headlines import distinct
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.metrics.retrieval import retrieval_metrics
from kh_jax.metrics.rouge import Variant
from kh_jax.reading.record import Record
from kh_jax.reports.result_tables import result_tables
from kh_jax.text.detokenize import restore
from kh_jax.text.languages import language_code, stem
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import contains_phrase, is_stop_word, words
from tests import toy
from tests.text.test_detection import TEXTS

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
    kh(
        "prepare",
        news,
        "--out",
        corpus,
        "--language",
        "fr",
        "--validation-size",
        2,
        "--test-size",
        0,
        "--allow-near-duplicates",
    )
    assert json.loads((corpus / "corpus.json").read_text())["language"] == "fr"
    kh("train", "models/add_fuse_key", *tiny, "--data", corpus, "--out", run, "--steps", 150)
    one = toy.write_jsonl(tmp_path / "one.jsonl", FRENCH[13:14])
    limits = "--require-keyphrase", "--max-words", 8, "--json"
    (row,) = kh("generate", run, one, "--keyphrase", "théâtre", "-k", 1, *limits).rows
    assert row["headlines"][0]["text"].startswith("Le maire") and "théâtre" in row["headlines"][0]["text"]

    def ends(*arguments):
        phrases = json.dumps(kh("keyphrases", one, "--json", "-k", 20, *arguments).rows[0]["keyphrases"])
        return {phrase.split()[end] for phrase in json.loads(phrases) for end in (0, -1)}

    assert {"le", "de", "dans", "les"} & ends("--language", "en")
    assert not {"le", "de", "dans", "les"} & (ends("--language", "fr") | ends("--run", run))


def test_a_script_that_the_tokenizer_lacks_is_refused_with_a_way_out(kh, tiny, trained_run, tmp_path):
    rows = [{"headline": "ሰላም ለዓለም", "article": f"ዛሬ በከተማው {n} ሰዎች ስለ ሰላም ለዓለም ተናገሩ።"} for n in range(6)]
    news = toy.write_jsonl(tmp_path / "am.jsonl", rows)
    kh("prepare", news, "--out", tmp_path / "corpus")
    result = kh(
        "train", "models/base", *tiny, "--data", tmp_path / "corpus", "--out", tmp_path / "run", status=2
    )
    assert "The tokenizer of" in result.err and "xlm-roberta-base" in result.err
    rows = kh("generate", trained_run, news, "--json", "--language", "am").rows
    assert "xlm-roberta-base" in rows[0]["error"]


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("fr", ["Le bac revient, a dit M. Brun hier.", "Le plan de J. Roux est rejeté."]),
        ("fr", ["M. Le Gall, J.-P. Le Goff et M. de Sève y vont.", "Le Dr. Petit et Me. Blanc aussi."]),
        ("fr", ["Il manque de vitamine C.", "Le médecin le dit.", "Il fait 30 °C.", "Paris étouffe."]),
        ("fr", ["En 2020 M. Brun a payé.", "Dalby attend."]),
        ("es", ["Lo dijo J. A. Gómez al Sr. Ruiz.", "Nadie respondió."]),
        ("it", ["Lo ha detto G. Rossi ieri.", "Poi è uscito."]),
        ("nl", ["Dat zei A. van Dam tegen mevr. Bos.", "Daarna ging hij."]),
        ("pl", ["Mówi o tym Ł. Nowak i dr. Kowal.", "Potem wyszli."]),
        ("tr", ["Bunu Ş. Kaya ve Sn. Demir söyledi.", "Sonra gittiler."]),
        ("uk", ["Про це сказав О. В. Петренко.", "Потім він пішов."]),
        ("zh", ["渡轮停航。", "明天复航。"]),
    ],
)
def test_no_sentence_ends_at_a_title_or_an_initial(language, sentences):
    assert split_sentences(" ".join(sentences), language) == sentences


def test_a_persian_word_is_not_cut_at_its_non_joiner(kh, tmp_path):
    ships, arrive = "کشتی\u200cهای", "می\u200cآیند"
    article = f"{ships} بزرگ فردا به بندر {arrive}."
    assert words(article) == [ships, "بزرگ", "فردا", "به", "بندر", arrive]
    assert not contains_phrase(article, "کشتی", "fa")
    # An uncased BERT drops the non-joiner.
    assert restore("کشتیهای بزرگ", article, cased=False) == f"{ships} بزرگ"
    news = toy.write_jsonl(tmp_path / "fa.jsonl", [{"article": article}])
    found = " ".join(kh("keyphrases", news, "--language", "fa", "--json").rows[0]["keyphrases"]).split()
    assert ships in found and set(found) <= set(words(article))


def test_keyphrases_match_by_the_case_rules_of_the_language():
    assert contains_phrase("Yeni IŞIK geldi", "ışık", "tr") and contains_phrase("Yeni IŞIK geldi", "ışık")
    assert not contains_phrase("KIR evi", "kir", "tr")
    assert is_stop_word("İÇİN", "tr")
    assert from_headline("IŞIK KULESİ YANDI", "Dün ışık kulesi açıldı.", "tr") == ["ışık kulesi"]
    assert keyphrase_metrics([["IŞIK KULESİ"]], ["ışık kulesi"], [1], "tr")["em@1"] == 100
    assert distinct([["IŞIK", "ışık"]], 2, "tr")["distinct1"] == 0.5
    assert retrieval_metrics([["IŞIKLAR"], ["Liman"]], [["ışık"], []], 1, language="tr")["hit@1"] == 100


def test_words_that_differ_in_an_accent_are_different_in_every_metric():
    assert keyphrase_metrics([["bán cá"]], ["bàn cà"], [1])["recall@1"] == 0
    assert distinct([["bán cá", "bàn cà"]], 2)["distinct1"] == 1
    assert retrieval_metrics([["bán cá"], ["phà"]], [["bàn cà"], []], 1, language="vi")["hit@1"] == 0
    assert not contains_phrase("bán cá", "bàn cà", "vi")


@pytest.mark.parametrize(("unicode", "f1"), [(True, 0), (False, 44.44)])
def test_the_first_headline_and_best_of_k_have_the_same_tokens(unicode, f1):
    records = [Record("1", "Ein Satz.", "Müller übt Kritik")]
    scores = score_headlines([["Möller ißt Brot"]], records, 1, Variant(stem=True, unicode=unicode))
    assert scores["rouge1"]["f1"] == scores["rouge1@1"] == pytest.approx(f1, abs=0.01)


def test_a_table_names_the_tokens_of_each_system_if_they_differ():
    records = [Record("1", "Ein Satz.", "Kritik")]
    results = [
        {"system": name, "scores": {**score_headlines([["Brot"]], records, 1, variant), "keyphrases": "none"}}
        for name, variant in (("A", Variant()), ("B", Variant(unicode=False)))
    ]
    (table,) = result_tables(results)
    assert "A: ROUGE 1.5.5 with Unicode" in table.note and "B: ROUGE 1.5.5 with the Perl" in table.note


def test_the_lead_baseline_is_ten_characters_of_chinese():
    records = [Record("1", TEXTS["zh"], TEXTS["zh"][:11])]
    assert score_headlines([[""]], records, 1)["lead"]["rouge1"]["f1"] == 100


def test_score_keeps_letters_and_finds_the_language(kh, tmp_path):
    def score(prediction, reference, *flags):
        for name, text in (("ours", prediction), ("gold", reference)):
            (tmp_path / name).write_text(text, "utf-8")
        return kh("score", tmp_path / "ours", tmp_path / "gold", "--json", *flags).rows[0]

    assert score("Möller ißt Brot", "Müller übt Kritik")["rouge1"]["f1"] == 0
    assert round(score("Möller ißt Brot", "Müller übt Kritik", "--no-unicode")["rouge1"]["f1"]) == 44
    assert score("IŞIK", "ışık", "--language", "tr")["rouge1"]["f1"] == 100
    assert "french" in score("Le ferry", TEXTS["fr"], "--stem")["variant"]


def test_only_the_papers_sweeps_have_the_perl_scripts_tokens():
    for name in ("headlines", "nyt", "duc"):
        assert not load_sweep(
            f"sweeps/paper_{name}", ["Sweep.variants = {'A': ['models/abs']}", "Sweep.baseline = ''"]
        ).sweep.unicode
    default, perl = (load_sweep("sweeps/small_duc", given) for given in ([], ["Sweep.unicode = False"]))
    assert default.sweep.unicode
    assert default.rows[0].run == perl.rows[0].run and default.rows[0].name != perl.rows[0].name


@pytest.fixture
def mixed_news(tmp_path):
    rows = [toy.stories(1)[0], {"id": "de", "headline": "Fähre", "article": TEXTS["de"]}, toy.stories(2)[1]]
    return toy.write_jsonl(tmp_path / "mixed.jsonl", rows)


@pytest.mark.parametrize("command", ["generate", "check", "keyphrases"])
def test_a_row_in_another_language_gets_an_error_in_its_place(kh, trained_run, mixed_news, command):
    arguments = (mixed_news, "--run", trained_run) if command == "keyphrases" else (trained_run, mixed_news)
    first, german, last = kh(command, *arguments, "--json").rows
    assert "error" not in first and "error" not in last
    assert all(part in german["error"] for part in ("German", "English", "--language de"))
    assert "error" not in kh(command, *arguments, "--json", "--language", "de").rows[1]


def test_python_refuses_another_language_until_it_is_stated(trained_run):
    with pytest.raises(UserError, match=r'German.*English.*language="de"'):
        kh_jax.load(trained_run).headlines(TEXTS["de"], k=1)
    assert kh_jax.load(trained_run, language="German").headlines(TEXTS["de"], k=1)[0]


def test_keyphrases_without_a_model_follow_each_rows_language(kh, mixed_news):
    phrases = kh("keyphrases", mixed_news, "--json", "-k", 20).rows[1]["keyphrases"]
    assert not any(is_stop_word(phrase.split()[end], "de") for phrase in phrases for end in (0, -1))


def test_evaluate_refuses_a_split_in_another_language(kh, trained_run, tmp_path):
    rows = [{"headline": f"Fähre {n} fährt wieder", "article": f"{TEXTS['de']} Linie {n}."} for n in range(2)]
    train, test = (
        toy.write_jsonl(tmp_path / name, each) for name, each in (("a.jsonl", FRENCH), ("b.jsonl", rows))
    )
    kh(
        "prepare",
        train,
        "--test",
        test,
        "--out",
        tmp_path / "corpus",
        "--language",
        "mul",
        "--validation-size",
        0,
    )
    command = "evaluate", trained_run, "--data", tmp_path / "corpus", "-k", 1, "--examples", 2, "--json"
    assert "in German, not English" in kh(*command, status=2).err
    (scores,) = kh(*command, "--language", "de").rows
    assert scores["failed"] == 0 and "german" in scores["rouge_variant"]
    # The model is uncased, so no share of invented names can be measured.
    assert "unsupported_number" in scores and "unsupported_name" not in scores
