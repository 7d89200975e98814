import pytest

from kh_jax.metrics.form import CUT_OFF_END, OPEN_QUOTATION, REPEAT, form_flaws, inflected_occurrences

MISSILES = "North Korea fired two missiles towards South Korea on Monday, the army of South Korea said."
APART = "North Korea fired two missiles. They flew towards South Korea."
CUP = "Manchester United beat Manchester City 2-1 on Sunday to win the cup."
VOTE = "Keir Starmer called a vote on Acme Inc today. Sir Keir Starmer said that it was late."


@pytest.mark.parametrize(
    ("headline", "article", "expected"),
    [
        ("North Korea fires two missiles towards South Korea", MISSILES, []),
        ("North Korea fires two missiles towards South Korea", APART, []),
        ("North Korea fires two missiles towards South", MISSILES, [CUT_OFF_END]),
        ("North Korea fires two missiles towards", MISSILES, [CUT_OFF_END]),
        ("North Korea fires missiles, two missiles", MISSILES, [REPEAT]),
        ("Manchester United beat Manchester City 2-1", CUP, []),
        ("Manchester United beat Manchester City in Manchester final", CUP, [REPEAT]),
        ("Manchester United 'win the cup", CUP, [OPEN_QUOTATION]),
        ("Starmer calls vote, says Starmer", VOTE, [REPEAT]),
        ("Starmer on Starmer's vote", "Keir Starmer said that the Starmer plan needs a vote.", [REPEAT]),
        ("Tax cut follows tax rise", "A tax cut will follow the tax rise.", []),
        ("Tax cut follows tax cut", "A tax cut will follow the tax rise.", [REPEAT]),
        ("Rivals meet face to face", "The rivals met face to face.", []),
        ("Profits fall at Sainsbury's", "Profits fell at Sainsbury's in May.", []),
        ("Profits fall at Norway's", "Profits fell at Norway's banks.", [CUT_OFF_END]),
        ("Fares to rise in London", "London Mayor Anna Berg will raise fares.", []),
        ("Music of the '90s returns on 13\" discs", "", []),
        ("Minister calls plan „reckless“", "", []),
        ("Minister calls plan «reckless", "", [OPEN_QUOTATION]),
        ("Council Votes to Close Library After", "", [CUT_OFF_END]),
        ("Troops fight IS", "", []),
        ("Starmer calls vote on Acme", VOTE, []),
        ("Vote called by Keir", VOTE, [CUT_OFF_END]),
    ],
)
def test_blemishes(headline, article, expected):
    assert form_flaws(headline, article) == expected


def test_a_word_is_found_in_all_its_forms_and_not_inside_another():
    assert inflected_occurrences("Boats, a boat's crew and boating, but no lifeboat", "boat") == [
        "Boats",
        "boat's",
        "boating",
    ]
    assert inflected_occurrences("Two electric boats", "electric boat") == ["electric boats"]
    assert inflected_occurrences(
        "Cities stopped taxes, hoping", "city stop tax hope"
    ) and inflected_occurrences("boat bus", "boats bus")
    assert not any(
        inflected_occurrences("New Universal Customs", word) for word in ("news", "university", "customer")
    )


def test_a_phrase_with_no_words_has_no_forms():
    assert inflected_occurrences("Two boats - and a third", "-") == []
