import pytest

from kh_jax.text.house_style import convert_case

ARTICLE = (
    "The council in Lindvik will buy an iPhone app for the NATO ferry, said Anna O'Neill's long-serving aide."
)


@pytest.mark.parametrize(
    ("text", "case", "expected"),
    [
        ("council to buy iPhone app for NATO ferry", "title", "Council to Buy iPhone App for NATO Ferry"),
        ("Lindvik: a ferry to pay for", "title", "Lindvik: A Ferry to Pay For"),
        ("long-serving aide won't buy", "title", "Long-Serving Aide Won't Buy"),
        ("Council In Lindvik To Buy NATO Ferry", "sentence", "Council in Lindvik to buy NATO ferry"),
        ("COUNCIL IN LINDVIK BUYS IPHONE APP", "sentence", "Council in Lindvik buys iPhone app"),
        ("iPhone App For Anna O'Neill's Aide", "sentence", "iPhone app for Anna O'Neill's aide"),
        ("council To Buy", "as_written", "council To Buy"),
    ],
)
def test_names_keep_the_articles_capitals(text, case, expected):
    assert convert_case(text, case, ARTICLE) == expected


@pytest.mark.parametrize("text", ["Anna van der Berg to set up a shop", "ANNA VAN DER BERG TO SET UP A SHOP"])
def test_a_verbs_particle_gets_a_capital_and_a_names_does_not(text):
    article = "The baker Anna van der Berg will set up a shop in a van."
    assert convert_case(text, "title", article) == "Anna van der Berg to Set Up a Shop"
    assert convert_case("shop in van opens", "title", article) == "Shop in Van Opens"


def test_a_turkish_i_keeps_its_dot():
    assert convert_case("iki ılık gün", "title", "", "tr") == "İki Ilık Gün"
