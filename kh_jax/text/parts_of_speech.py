"""English parts of speech, from Brill's tagger as TextBlob ships it. Tags are the Penn Treebank's."""

from kh_jax.text.words import words


def tags(clause: list[str]) -> tuple[list[str], list[str]]:
    """Each word's commonest part of speech, and its part of speech in this clause."""
    from textblob.en import lexicon, parser

    tagged = parser.find_tags(clause)
    alone = [tag for _, tag in tagged]
    return alone, [tag for _, tag in lexicon.context.apply(tagged)]


def has_verb(headline: str) -> bool:
    """Whether the headline says something of its subject, unlike "The start hut in St. Moritz". An infinitive
    counts, as in "Library to close"."""
    from textblob.en import lexicon

    own = [word.lower() for word in words(headline)]
    if any(tag.startswith(("VB", "MD", "TO")) for tag in tags(own)[1]):
        return True
    # The tagger learnt from prose in the past tense, and takes many a headline's verb for a plural noun.
    # "Crashes" can be a verb, since "crashed" is one.
    stems = [word[:-cut] for word in own[1:] if word.endswith("s") for cut in (1, 2)]
    return any(lexicon.get(stem + "ed", "").startswith("VB") for stem in stems)
