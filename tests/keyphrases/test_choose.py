from kh_jax.keyphrases.choose import choose_different, standalone_first

RANKED = ["ferry fares", "Ferry Fares", "new ferry fare", "port of Aldon", "Aldon's port", "end of May"]


def test_near_copies_are_passed_over():
    assert choose_different(RANKED, 3) == ["ferry fares", "port of Aldon", "end of May"]


def test_near_copies_fill_up_but_identical_phrases_never_do():
    assert choose_different(RANKED, 9)[3:] == ["new ferry fare", "Aldon's port"]


def test_a_smaller_choice_is_a_prefix_of_a_larger():
    for k in range(7):
        assert choose_different(iter(RANKED), k) == choose_different(RANKED, 9)[:k]


def test_pieces_of_a_sentence_rank_below_phrases_that_stand_alone():
    pieces = [
        "Last week senior Olsen",
        "week senior Olsen",
        "robots will go",
        "Premier Olsen's",
        "ferry fares on",
        "vote on Tuesday",
    ]
    whole = ["Bank of Norway", "Olsen's budget", "last ferry", "Theresa May"]
    assert list(standalone_first([*pieces, *whole])) == [*whole, *pieces]
