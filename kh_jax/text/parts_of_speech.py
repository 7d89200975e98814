"""English parts of speech, from Brill's tagger as TextBlob ships it. Tags are the Penn Treebank's."""

from kh_jax.text.words import words


def pos_tags(clause: list[str]) -> tuple[list[str], list[str]]:
    """Returns each word's most common part of speech, and its part of speech in the context of `clause`."""
    from textblob.en import lexicon, parser

    tagged = parser.find_tags(clause)
    context_free = [tag for _, tag in tagged]
    return context_free, [tag for _, tag in lexicon.context.apply(tagged)]


def has_verb(headline: str) -> bool:
    """Whether the headline has a verb.

    "The start hut in St. Moritz" has none. An infinitive counts, as in "Library to close".
    """
    from textblob.en import lexicon

    headline_words = [word.lower() for word in words(headline)]
    if any(tag.startswith(("VB", "MD", "TO")) for tag in pos_tags(headline_words)[1]):
        return True
    # The tagger was trained on prose in the past tense, and often takes a headline's verb for a plural noun.
    # So a word such as "crashes" counts as a verb if "crashed" is one.
    stems = [word[:-cut] for word in headline_words[1:] if word.endswith("s") for cut in (1, 2)]
    return any(lexicon.get(stem + "ed", "").startswith("VB") for stem in stems)
