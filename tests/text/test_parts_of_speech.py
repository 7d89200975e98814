import pytest

from kh_jax.text.parts_of_speech import has_verb


@pytest.mark.parametrize(
    "headline", ["Lorry crashes in Kent", "Library to close", "COUNCIL BOUGHT TWO BOATS", "Dalby Wins Cup"]
)
def test_a_headlines_verb_is_found_in_any_tense_and_case(headline):
    assert has_verb(headline)


@pytest.mark.parametrize("label", ["The old harbour of Lindvik", "Prime Minister Anna Berg", ""])
def test_a_label_has_none(label):
    assert not has_verb(label)
