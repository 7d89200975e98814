"""Converts records to token ids. Training and inference share this code, so a model sees the same inputs in
both.

A source is one segment of text or, for a hierarchical model, several: its sentences or extractive summaries.
A span target is a keyphrase's first and last position in the source.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Features
from kh_jax.metrics.form import inflected_occurrences
from kh_jax.reading.record import Record
from kh_jax.text.passages import lead_and_passage
from kh_jax.text.sentences import split_sentences
from kh_jax.text.stand_ins import StandIns
from kh_jax.text.tokenizer import Encoded, Tokenizer
from kh_jax.text.words import content_words, find_phrase

# Separates the segments of a source, and a record's keyphrases, in a flat list of ids.
SEPARATOR = -1
# Text is cut to this many characters per token before it is tokenised. No tokenizer averages as many, so the
# rest would be truncated anyway.
CHARACTERS_PER_TOKEN = 16


class Source(NamedTuple):
    """The encoder's input for one article.

    Attributes:
        ids: the token ids, with `SEPARATOR` between segments.
        texts: the text of each segment, before truncation.
        offsets: each token's start and end in the text of a single-segment source. They are computed only for
            span targets and extended vocabularies.
        extra_words: the out-of-vocabulary words that an extended vocabulary adds for this article.
        cut: whether any segment was truncated.
    """

    ids: list[int]
    texts: list[str]
    offsets: list[tuple[int, int]]
    extra_words: list[str]
    cut: bool


class Featurizer:
    """Tokenises sources, keyphrases and targets as `features` describes.

    Characters that the tokenizer lacks are first replaced by ASCII stand-ins, such as "o" for "ø".
    """

    def __init__(self, features: Features, tokenizer: Tokenizer) -> None:
        self.features, self.tokenizer = features, tokenizer
        self.stand_ins = StandIns(tokenizer)
        # A segment also holds `opening`, which is a start token or nothing, and an end token.
        self._max_text_tokens = features.source_length - len(tokenizer.opening) - 1
        self._prefix_tokens = len(self._encode([features.source_prefix.strip()])[0])

    def sources(self, records: Sequence[Record]) -> list[Source]:
        features, tokenizer = self.features, self.tokenizer
        segments = [self._segment_texts(record) for record in records]
        max_characters = features.source_length * CHARACTERS_PER_TOKEN
        all_texts = [text[:max_characters] for texts in segments for text in texts]
        if features.target == "span" or features.extended_vocabulary:
            encoded = iter(tokenizer.encode_with_offsets(all_texts))
        else:
            encoded = (Encoded(ids, []) for ids in self._encode(all_texts))
        sources = []
        for texts in segments:
            joined: list[int] = []
            extra_words: list[str] = []
            cut = False
            for text in texts:
                ids, offsets = next(encoded)
                cut |= len(ids) > self._max_text_tokens or len(text) > max_characters
                ids, offsets = ids[: self._max_text_tokens], offsets[: self._max_text_tokens]
                if features.extended_vocabulary:
                    ids = self._with_extended_ids(ids, offsets, text, extra_words, add_words=True)
                joined += [*tokenizer.opening, *ids, tokenizer.end, SEPARATOR]
            offsets = [(0, 0)] * len(tokenizer.opening) + offsets + [(0, 0)]
            sources.append(Source(joined[:-1], texts, offsets, extra_words, cut))
        return sources

    def _encode(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenizer.encode([self.stand_ins.substitute(text) for text in texts])

    def _segment_texts(self, record: Record) -> list[str]:
        features = self.features
        if features.target == "span":
            return [record.article]
        if features.source == "article":
            texts = [record.article]
        elif features.source == "lead_and_passage":
            texts = [self._lead_and_passage(record)]
        elif features.source == "chosen_sentences":
            texts = [self._chosen_sentences(record.article)]
        elif features.needs_extracts:
            from kh_jax.extractive.methods import extract

            texts = list(record.extracts or extract(record.article, language=features.language))
            if features.source == "joined_extracts":
                texts = [" ".join(texts)]
        else:
            sentences = split_sentences(record.article, features.language) or [""]
            texts = sentences if features.hierarchical else sentences[:1]
        return [features.source_prefix + " ".join(text.split()) for text in texts[: features.segments]]

    def _lead_and_passage(self, record: Record) -> str:
        """Returns the article's lead and the passage around the record's first keyphrase, which the article
        may spell differently. Without a keyphrase, it returns the article."""
        article = record.article
        if not record.keyphrases:
            return article
        phrase = _spelling_in_article(article, record.keyphrases[0], self.features.language)

        def count_tokens(text: str) -> int:
            return len(self._encode([text])[0])

        return lead_and_passage(article, phrase, self._max_text_tokens - self._prefix_tokens, count_tokens)

    def text_from_passage(self, article: str, keyphrase: str) -> str | None:
        """Returns the article from the start of the keyphrase's passage, or None if the model's source for
        this keyphrase has no separate passage."""
        if self.features.source != "lead_and_passage":
            return None
        source_text = self._lead_and_passage(Record("", article, keyphrases=(keyphrase,)))
        after_gaps = (source_text[gap.end() :] for gap in re.finditer(r" \.\.\. ", source_text))
        return None if source_text == article else next(filter(article.endswith, after_gaps), None)

    def _chosen_sentences(self, article: str) -> str:
        from kh_jax.extractive.shorten import shorten

        def fits(text: str) -> bool:
            text = self.features.source_prefix + " ".join(text.split())
            return (
                len(self._encode([text[: self._max_text_tokens * CHARACTERS_PER_TOKEN]])[0])
                < self._max_text_tokens
            )

        return shorten(article, fits, self.features.language)

    def _with_extended_ids(
        self,
        ids: list[int],
        offsets: list[tuple[int, int]],
        text: str,
        extra_words: list[str],
        add_words: bool,
    ) -> list[int]:
        """Replaces each unknown token whose word is in `extra_words` by that word's id past the vocabulary.
        With `add_words`, new unknown words are first appended to `extra_words`."""
        extended = []
        for id_, (start, end) in zip(ids, offsets, strict=True):
            if id_ == self.tokenizer.unknown:
                word = self.tokenizer.normalize(text[start:end]).strip()
                if add_words and word not in extra_words:
                    extra_words.append(word)
                if word in extra_words:
                    id_ = self.tokenizer.size + extra_words.index(word)
            extended.append(id_)
        return extended

    def encode_target(self, text: str, source: Source) -> list[int]:
        """Returns the decoder's ids for `text`, with no end token. They may include the unknown token, and
        ids of the source's extended vocabulary."""
        text = " ".join(text.split())
        if not self.features.extended_vocabulary:
            return self._encode([text])[0]
        ids, offsets = self.tokenizer.encode_with_offsets([text])[0]
        return self._with_extended_ids(ids, offsets, text, source.extra_words, add_words=False)

    def keyphrases(self, phrases: Sequence[str]) -> list[list[int]]:
        """Returns the input ids of each keyphrase. "" stands for no keyphrase."""
        template = self.features.keyphrase_template
        encoded = self._encode(template.replace("{}", " ".join(text.split())) for text in phrases)
        if self.features.first_pieces_only:
            encoded = list(map(self.tokenizer.word_start_ids, encoded))
        elif (opening := self.tokenizer.opening) and self.features.keyphrase_length > 2:
            # [CLS] and [SEP] serve as attention sinks when no word of the phrase is relevant.
            max_tokens = self.features.keyphrase_length - 2
            encoded = [[*opening, *ids[:max_tokens], self.tokenizer.end] if ids else [] for ids in encoded]
        # The empty phrase becomes one end token. Attention over nothing but padding would depend on the
        # padded length.
        encoded = [
            ids if ids or text else [self.tokenizer.end] for ids, text in zip(encoded, phrases, strict=True)
        ]
        return [ids[: self.features.keyphrase_length] for ids in encoded]

    def with_end_token(self, ids: list[int], length: int | None = None) -> list[int]:
        """Appends the end token to a target, and truncates it to `length` or `Features.target_length`.

        A truncated target thus has no end token, or the model would learn to stop in the middle of a word.
        """
        return [*ids, self.tokenizer.end][: length or self.features.target_length]


def _spelling_in_article(article: str, phrase: str, language: str) -> str:
    """Returns the phrase as the article spells it. If the article lacks the phrase, it returns the phrase's
    content word that is rarest in the article, or failing that the phrase itself."""
    # This fast path avoids compiling a regular expression for most phrases.
    is_plain = (phrase[:1] + phrase[-1:]).isalnum() and f" {phrase} " in article
    if is_plain or re.search(rf"\b{re.escape(phrase)}\b", article):
        return phrase
    if span := find_phrase(article, phrase, language, skip_stop_words=True):
        return article[slice(*span)]
    forms = [
        inflected_occurrences(article, part, language) for part in (phrase, *content_words(phrase, language))
    ]
    return (forms[0] or min(filter(None, forms), key=len, default=[phrase]))[0]


def split_segments(ids: np.ndarray) -> list[np.ndarray]:
    """Splits `ids` at each `SEPARATOR`."""
    ends = np.flatnonzero(ids == SEPARATOR).tolist()
    return [ids[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(ids)], strict=True)]


def pad_rows(rows: Sequence[Sequence[int] | np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Pads ragged ids with -1 to `shape`, which is [batch, length] or [batch, segment, length]. For the
    latter, each row is first split at its separators."""
    padded = np.full(shape, -1, np.int32)
    for padded_row, row in zip(padded, rows, strict=False):
        if len(shape) == 3:
            padded_row[:] = pad_rows(split_segments(np.asarray(row)), shape[1:])
        else:
            padded_row[: len(row)] = row
    return padded
