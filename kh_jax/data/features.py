"""Converts records to token ids. Training and inference share this code, so a model sees the same inputs in
both.

A source is one segment of text or, for a hierarchical model, several: its sentences or extractive summaries.
A span target is a keyphrase's first and last position in the source.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kh_jax.config.sections import Denoising, Features
from kh_jax.data import denoising
from kh_jax.data.batch import ExtraFeatures
from kh_jax.errors import UserError
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.metrics.faithfulness import is_supported
from kh_jax.metrics.form import inflected_occurrences
from kh_jax.reading.extra_columns import BadCell, parse_number, parse_weight
from kh_jax.reading.record import WEIGHT, Record
from kh_jax.text.detection import detect_other_language
from kh_jax.text.passages import lead_and_passage
from kh_jax.text.sentences import split_sentences
from kh_jax.text.stand_ins import StandIns
from kh_jax.text.tokenizer import Encoded, Tokenizer
from kh_jax.text.words import contains_phrase, content_words, find_phrase

# Separates the segments of a source, and a record's keyphrases, in a flat list of ids.
SEPARATOR = -1
# Text is cut to this many characters per token before it is tokenised. No tokenizer averages as many, so the
# rest would be truncated anyway.
_CHARACTERS_PER_TOKEN = 16
# The number of TF-IDF keyphrases that are cached with each example. Training replaces the record's keyphrase
# by one of them in a fraction `Features.found_share` of the examples.
_TFIDF_KEYPHRASES = 5
# Articles that are not in `Features.language` are counted under this prefix followed by their language.
OTHER_LANGUAGE_PREFIX = "language "

# Maps feature names to lists of ids for token features, and to numbers for float features.
Example = dict[str, Any]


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

    Args:
        idf: the corpus's document frequencies, which rank keyphrases for `Features.found_share`.
        extra: the features that the training objective needs besides the inputs, keyphrases and targets.
        noise: the denoising settings. If they are enabled, examples are made without headlines.
    """

    def __init__(
        self,
        features: Features,
        tokenizer: Tokenizer,
        idf: Idf | None = None,
        extra: ExtraFeatures | None = None,
        noise: Denoising | None = None,
    ) -> None:
        self.extra, self.noise = extra or ExtraFeatures(), noise or Denoising()
        self.features, self.tokenizer, self._idf = features, tokenizer, idf or Idf.empty()
        self.stand_ins = StandIns(tokenizer)
        # A segment also holds `opening`, which is a start token or nothing, and an end token.
        self._max_text_tokens = features.source_length - len(tokenizer.opening) - 1
        self._prefix_tokens = len(self._encode([features.source_prefix.strip()])[0])

    def sources(self, records: Sequence[Record]) -> list[Source]:
        features, tokenizer = self.features, self.tokenizer
        segments = [self._segment_texts(record) for record in records]
        max_characters = features.source_length * _CHARACTERS_PER_TOKEN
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
        may spell differently. Without a keyphrase, or for denoising, it returns the article."""
        article = record.article
        if self.noise.enabled or not record.keyphrases:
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
                len(self._encode([text[: self._max_text_tokens * _CHARACTERS_PER_TOKEN]])[0])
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

    def examples(self, records: Sequence[Record], counts: Counter[str]) -> list[Example]:
        """Returns the training examples, and adds what was truncated or dropped to `counts`.

        `training.messages` has the sentences that report these counts. "Unwritable" text has characters or
        words that the tokenizer lacks, and an "unread" keyphrase lies outside the text that the model sees.
        """
        return [example for _, example in self.records_with_examples(records, counts)]

    def records_with_examples(
        self, records: Sequence[Record], counts: Counter[str]
    ) -> Iterator[tuple[Record, Example]]:
        """Like `examples`, but yields each example together with its record."""
        for record, source in zip(records, self.sources(records), strict=True):
            counts["rows"] += 1
            if language := detect_other_language(record.article, self.features.language):
                counts[f"{OTHER_LANGUAGE_PREFIX}{language}"] += 1
            if self.stand_ins.unencodable_share(record.headline + record.article[:200]) > 0.5:
                counts["unwritable_rows"] += 1
            if (extra := self._extra_features(record, source, counts)) is None:
                continue
            example = (
                self._denoising_example(source, counts)
                if self.noise.enabled
                else self._supervised_example(record, source, counts)
            )
            if example is not None:
                if source.cut:
                    counts["cut_sources"] += 1
                yield record, {"inputs": source.ids, **example, **extra}

    def _extra_features(self, record: Record, source: Source, counts: Counter[str]) -> Example | None:
        """Returns the further features that the objective needs, or None if the record is to be dropped.

        The record's weight is included even if the objective does not ask for it, so that no objective
        ignores it.
        """
        columns = record.columns
        if not columns.keys() >= {*self.extra.tokens, *self.extra.floats} - {WEIGHT}:
            counts["no_feature"] += 1
            return None
        values: Example = {
            name: self.with_end_token(self.encode_target(columns[name], source)) for name in self.extra.tokens
        }
        for name in columns.keys() & {WEIGHT, *self.extra.floats}:
            try:
                values[name] = (
                    parse_weight(columns[name]) if name == WEIGHT else parse_number(columns[name], name)
                )
            except BadCell as error:
                raise UserError(
                    f"The example {record.id} cannot be used: {error} ({columns[name][:40]!r})."
                ) from None
        if values.get(WEIGHT) == 0:
            counts["zero_weight"] += 1
            return None
        return values

    def with_end_token(self, ids: list[int], length: int | None = None) -> list[int]:
        """Appends the end token to a target, and truncates it to `length` or `Features.target_length`.

        A truncated target thus has no end token, or the model would learn to stop in the middle of a word.
        """
        return [*ids, self.tokenizer.end][: length or self.features.target_length]

    def _denoising_example(self, source: Source, counts: Counter[str]) -> Example | None:
        """Returns the features that `denoising.Masker` needs, or None if there is nothing to mask. The
        keyphrase is empty, since a real one could reveal the masked text."""
        prefix = self.features.source_prefix
        text_start = len(self.tokenizer.opening) + (len(self._encode([prefix])[0]) if prefix else 0)
        ends = [index for index, id_ in enumerate([*source.ids, SEPARATOR]) if id_ == SEPARATOR]
        ranges = [(start + 1 + text_start, end - 1) for start, end in zip([-1, *ends], ends, strict=False)]
        if self.noise.method == "lead_sentence" and not self.features.hierarchical:
            ranges = self._sentence_ranges(source.texts[0], *ranges[0])
        example = denoising.masking_features(ranges, self.noise, self.features)
        if example is None:
            counts["nothing_to_mask"] += 1
            return None
        return example | {"keyphrases": self.keyphrases([""])[0], "targets": []}

    def _sentence_ranges(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """Returns the token ranges of the first sentences of a single-segment source, whose text spans the
        tokens from `start` to `end`. Only the last range can be a truncated sentence."""
        text = text.removeprefix(self.features.source_prefix)[: self._max_text_tokens * _CHARACTERS_PER_TOKEN]
        sentences = split_sentences(text, self.features.language)[: self.noise.lead_sentences + 1]
        # Each sentence is tokenised with all the text before it, since tokens can depend on that text.
        stops = itertools.accumulate(
            sentences, lambda stop, sentence: text.find(sentence, stop) + len(sentence), initial=0
        )
        prefixes = self._encode(self.features.source_prefix + text[:stop] for stop in list(stops)[1:])
        bounds = [start, *(min(end, len(self.tokenizer.opening) + len(ids)) for ids in prefixes)]
        return [(first, last) for first, last in itertools.pairwise(bounds) if first < last]

    def _supervised_example(self, record: Record, source: Source, counts: Counter[str]) -> Example | None:
        """Returns the record's keyphrases and targets, or None if the record is to be dropped."""
        features = self.features
        is_partial = not features.hierarchical and (source.cut or features.source != "article")
        needs_text = features.least_support or (is_partial and (record.keyphrases or features.found_share))
        visible_text = self._visible_text(source) if needs_text else record.article
        # A keyphrase that occurs only in the part of the article that the model does not see would teach it
        # to hallucinate.
        phrases = [
            phrase
            for phrase in record.keyphrases
            if not is_partial
            or self._contains(visible_text, phrase)
            or not self._contains(record.article, phrase)
        ]
        if record.keyphrases and features.target != "headline" and record.keyphrases[0] not in phrases:
            counts["lost_spans"] += 1
            return None
        if (targets := self._targets(record, source, visible_text, counts)) is None:
            return None
        if record.keyphrases and not phrases:
            counts["unread_keyphrases"] += 1
            phrases = [""]
        alternatives = self._alternative_keyphrases(visible_text if is_partial else record.article)
        choices = [*filter(None, self.keyphrases(phrases)), *alternatives]
        return {"keyphrases": [id_ for ids in choices for id_ in (*ids, SEPARATOR)][:-1], "targets": targets}

    def _contains(self, text: str, phrase: str) -> bool:
        return phrase in text or contains_phrase(text, phrase, self.features.language)

    def _alternative_keyphrases(self, text: str) -> list[list[int]]:
        """Returns the keyphrases that training may use instead of the record's.

        The list starts with an empty entry, which divides it from the record's keyphrases. Then come the ids
        of the empty keyphrase, for a fraction `Features.absent_share` of the examples, and then those of the
        TF-IDF keyphrases of `text`.
        """
        features = self.features
        if not (features.found_share or features.absent_share):
            return []
        ranked = (
            rank_phrases(text, self._idf, lead_bias=1.0, language=features.language)
            if features.found_share
            else []
        )
        return [
            [],
            *filter(
                None, self.keyphrases(["", *choose_different(ranked, _TFIDF_KEYPHRASES, features.language)])
            ),
        ]

    def _visible_text(self, source: Source) -> str:
        """Returns the source's text after truncation, to the nearest word."""
        if not source.cut:
            return " ".join(source.texts)
        encoded = self.tokenizer.encode_with_offsets(
            [text[: self._max_text_tokens * _CHARACTERS_PER_TOKEN] for text in source.texts]
        )
        ends = [
            offsets[self._max_text_tokens][1] if len(offsets) > self._max_text_tokens else None
            for _, offsets in encoded
        ]
        return " ".join(text[:end] for text, end in zip(source.texts, ends, strict=True))

    def _targets(
        self, record: Record, source: Source, visible_text: str, counts: Counter[str]
    ) -> list[int] | None:
        """Returns the target ids, or a span's first and last position.

        None drops the record: it has no target, its span is not in the source, or `visible_text` backs up too
        little of the target for `Features.least_support`.
        """
        features = self.features
        text = record.headline if features.target == "headline" else next(iter(record.keyphrases), "")
        if not text:
            counts["no_target"] += 1
            return None
        if features.target == "span":
            from kh_jax.keyphrases.spans import find_span

            span = find_span(record.article, text, np.array(source.offsets))
            if span is None:
                counts["lost_spans"] += 1
            return list(span) if span else None
        if features.least_support and not is_supported(
            text, visible_text, features.least_support, features.language
        ):
            counts["unsupported"] += 1
            return None
        ids = self.encode_target(text, source)
        if self.tokenizer.unknown in ids:
            counts["unwritable_targets"] += 1
        if len(ids) >= features.target_length:
            counts["cut_targets"] += 1
        return self.with_end_token(ids)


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
