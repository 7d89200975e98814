import pytest

from kh_jax.metrics.faithfulness import (
    article_numbers,
    faithfulness_metrics,
    unsupported_names,
    unsupported_numbers,
    unsupported_quotations,
)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("4.5%", "4.50 percent"),
        ("1,200", "1200"),
        ("$5m", "5 million dollars"),
        ("1.4 MLN", "1,400,000"),
        ("£2bn", "two billion pounds"),
        ("12", "Twelve"),
        ("a dozen", "12"),
        ("25", "twenty-five"),
        ("3RD QTR", "third quarter"),
        ("200,000", "two hundred thousand"),
        ("0.5", ".5"),
        ("G7", "G-7"),
        ("100m", "100 metres"),
    ],
)
def test_spellings_of_one_number_support_each_other(one, other):
    assert unsupported_numbers(one, other) == unsupported_numbers(other, one) == []
    assert unsupported_numbers(one, "77 others") != []


@pytest.mark.parametrize(
    ("headline", "article", "missing"),
    [
        ("Fares up 45%", "up 4.5%", ["45"]),
        ("Fares up 4%", "up 4.5%", ["4"]),
        ("200 jobs go", "1,200 jobs", ["200"]),
        ("A $5 billion deal", "$5 million", ["5 billion"]),
        ("Three hurt, 9 missing, 9 found", "Two were hurt", ["Three", "9"]),
        ("5 million homes", "5 to 6 million homes", []),
        ("No one hurt on first day", "Nobody was hurt", []),
    ],
)
def test_unsupported_numbers(headline, article, missing):
    assert unsupported_numbers(headline, article) == missing


def test_article_numbers():
    assert article_numbers("Twelve ships, 1,200 crew, 4.50% and $2,500,000 at 09:30.") == {
        *["12", "1,200", "1200", "4.50", "4.5", "2,500,000", "2500000", "2.5", "09", "9", "30"]
    }


ARTICLE = "Mayor Inés Varga told us that the U.K., Iranian firms and the United Nations back Aldon's port."


@pytest.mark.parametrize(
    ("headline", "missing"),
    [
        ("Port plan pleases Ines Varga and Tom Reed", ["Tom", "Reed"]),
        ("Backing for Varga's port from UK, UN and Iran", []),
        ("Port in Aldon wins British backing, United Kingdom says", []),
        ("Port gets US-backed loan from Iraq", ["US", "Iraq"]),
        ("Harbour grows: Critics call it 'Too costly'", []),
        ("NATO backs harbour", ["NATO"]),
        ("Harbour Plan Wins over NATO and McAdam", ["NATO", "McAdam"]),
        ("HARBOUR PLAN WINS OVER REED", []),
    ],
)
def test_unsupported_names(headline, missing):
    assert unsupported_names(headline, ARTICLE) == missing


def test_shares_are_over_all_headlines():
    headlines = [["Port opens", "Port hires 40"], ["Port hires Reed", "Port pays Reed 40"]]
    assert faithfulness_metrics(headlines, [ARTICLE] * 2) == {
        "unsupported": 75,
        "unsupported_number": 50,
        "unsupported_name": 50,
    }


@pytest.mark.parametrize(
    ("headline", "article", "flagged"),
    [
        ("Frost of 12 degrees", "It fell to −12 degrees.", ["12"]),
        ("Frost of -12", "It rose to 12 at noon.", ["-12"]),
        ("Frost of -12", "It fell to minus 12 at night.", []),
        ("Dalby win 3-0", "It ended 3-0.", []),
        ("Rate at 4.25%", "The rate is 4¼ percent.", []),
        ("Rate at 4 1/4%", "The rate is 4¼%.", []),
        ("Rate at 4%", "The rate is 4¼%.", ["4"]),
        ("Ferry costs £5m", "It costs $5 million.", ["£5m"]),
        ("Ferry costs 5 million dollars", "It costs $5m.", []),
        ("Road of 12 miles", "The road is 12 km long.", ["12 miles"]),
        ("Jailed for 6 years", "He got six months.", ["6 years"]),
        ("Fares up 5%", "Fares rose by 5 percentage points.", ["5%"]),
    ],
)
def test_signs_fractions_units_and_currencies(headline, article, flagged):
    assert unsupported_numbers(headline, article) == flagged


@pytest.mark.parametrize(
    ("headline", "flagged"),
    [
        ("Mayor: 'It's a tough winter'", ["It's a tough winter"]),
        ('Mayor: "We will sail"', []),
        ("Mayor vows to ‘sail in May’", []),
        ("Mayor: 'We sail in May'", ["We sail in May"]),
        ("Mayor says 'never again", ["never again"]),
        ("Islanders' ferry won't sail in the '90s style", []),
    ],
)
def test_quoted_words_are_ones_that_the_article_quotes(headline, flagged):
    article = "It's a tough winter in Lindvik. “We will sail in May,” the mayor said."
    assert unsupported_quotations(headline, article) == flagged
