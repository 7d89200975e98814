import pytest

from kh_jax.errors import UserError
from kh_jax.text.detection import detect_language, detect_other_language, infer_language
from tests import toy

TEXTS = {
    "en": "The town council voted on Monday to reopen the ferry line to the island, after months of repairs "
    "to the harbour wall. Tickets will cost the same as last year.",
    "de": "Der Stadtrat hat am Montag beschlossen, die Fährlinie zur Insel nach monatelangen Arbeiten an der "
    "Hafenmauer wieder zu öffnen. Die Fahrkarten kosten so viel wie im vorigen Jahr.",
    "fr": "Le conseil municipal a décidé lundi de rouvrir la ligne de ferry vers l'île, après des mois de "
    "travaux sur le mur du port. Les billets coûteront le même prix que l'an dernier.",
    "ru": "Городской совет в понедельник решил снова открыть паромную линию на остров после нескольких "
    "месяцев ремонта в порту. Билеты будут стоить столько же, сколько в прошлом году.",
    "he": "מועצת העיר החליטה ביום שני לפתוח מחדש את קו המעבורת אל האי, אחרי חודשים של תיקונים בנמל.",
    "zh": "市議會星期一決定，在港口圍牆修理數個月之後，重新開放前往該島的渡輪航線。票價將與去年相同。",
}


@pytest.mark.parametrize("language", TEXTS)
def test_an_article_has_its_language_and_no_other(language):
    text = TEXTS[language]
    assert detect_language(text) == detect_language(text.upper()) == language
    for expected in TEXTS:
        assert detect_other_language(text, expected) == (None if expected == language else language)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Der Stadtrat tagt am Montag.",
        f"{TEXTS['fr']} {TEXTS['fr'][::-1]} {TEXTS['en']}",
        f"{TEXTS['de']} {TEXTS['en']}",
        "Shr 12 cts vs 9 cts\nNet 1,204,000 vs 911,000\nRevs 31.2 mln vs 28.4 mln\n" * 4,
    ],
)
def test_short_text_mixed_text_and_tables_pass(text):
    assert detect_other_language(text, "en") is None


def test_the_toy_stories_are_english():
    assert not any(detect_other_language(story["article"], "en") for story in toy.stories(192))


def test_control_characters_do_not_stop_the_detector():
    assert detect_other_language(f"\x00\x85\ud800\uffff {TEXTS['de']}", "en") == "de"


def test_close_and_unknown_languages_are_given_the_doubt():
    danish = (
        "Byrådet besluttede mandag at genåbne færgeruten til øen efter flere måneders arbejde på havnen. "
        "Billetterne vil koste det samme som sidste år."
    )
    assert detect_other_language(danish, "en") == "da"
    assert (
        detect_other_language(danish, "nb")
        is detect_other_language(danish, "se")
        is detect_other_language(danish, "mul")
        is None
    )


def test_a_collection_has_its_commonest_language():
    assert infer_language([TEXTS["fr"]] * 3 + [TEXTS["en"]] * 2) == "fr"
    assert infer_language(TEXTS["de"].split(",") + TEXTS["de"].split(".")[1:] + ["Die Fähre"]) == "de"
    assert infer_language([]) == infer_language(["a b c"]) == "en"


def test_one_foreign_article_does_not_decide_among_short_ones():
    assert infer_language([TEXTS["de"], *TEXTS["en"].replace(".", ",").split(",") * 10]) == "en"


def test_a_given_language_stands_unless_the_articles_plainly_disagree():
    assert infer_language([TEXTS["fr"]] * 3 + [TEXTS["en"]], "en") == "en"
    assert infer_language(["a b c"], "fr") == "fr"
    assert infer_language([TEXTS["fr"]], "mul") == "mul"
    with pytest.raises(UserError, match=r"in French, not English.*--language fr"):
        infer_language([TEXTS["fr"]] * 3, "en")
