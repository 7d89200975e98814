"""From records to token ids. Training and inference both go through here."""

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
from kh_jax.metrics.form import forms_in
from kh_jax.reading.extra_columns import BadCell, parse_number, parse_weight
from kh_jax.reading.record import WEIGHT, Record
from kh_jax.text.detection import other_language
from kh_jax.text.passages import lead_and_passage
from kh_jax.text.stand_ins import StandIns
from kh_jax.text.tokenizer import Encoded, Tokenizer
from kh_jax.text.words import contains_phrase, content_words, find_phrase

# Stands between the segments of a source, and between a record's keyphrases.
SEPARATOR = -1
# No tokenizer averages this many characters a token, so text beyond it would be cut anyway.
_CHARACTERS_PER_TOKEN = 16
_FOUND = 5
# Begins the name of the count of articles in a language other than `Features.language`.
OTHER_LANGUAGE = "language "

# Token features as lists of ids, and float features as numbers.
Example = dict[str, Any]


class Source(NamedTuple):
    """`texts` are the segments that were read. `offsets` place a flat source's tokens in its text, where a
    model needs that. `extra_words` are the words that an extended vocabulary adds for this article."""

    ids: list[int]
    texts: list[str]
    offsets: list[tuple[int, int]]
    extra_words: list[str]
    cut: bool


class Featurizer:
    """`idf` is for `Features.found_share`. `extra` are the features that the objective asks for."""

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
        self._room = features.source_length - len(tokenizer.opening) - 1
        self._prefix_tokens = len(self._encode([features.source_prefix.strip()])[0])

    def sources(self, records: Sequence[Record]) -> list[Source]:
        features, tokenizer = self.features, self.tokenizer
        segments = [self._segments(record) for record in records]
        limit = features.source_length * _CHARACTERS_PER_TOKEN
        flat = [text[:limit] for texts in segments for text in texts]
        if features.target == "span" or features.extended_vocabulary:
            encoded = iter(tokenizer.encode_with_offsets(flat))
        else:
            encoded = (Encoded(ids, []) for ids in self._encode(flat))
        sources = []
        for texts in segments:
            joined: list[int] = []
            extra_words: list[str] = []
            cut = False
            for text in texts:
                ids, offsets = next(encoded)
                cut |= len(ids) > self._room or len(text) > limit
                ids, offsets = ids[: self._room], offsets[: self._room]
                if features.extended_vocabulary:
                    ids = self._extend(ids, offsets, text, extra_words, grow=True)
                joined += [*tokenizer.opening, *ids, tokenizer.end, SEPARATOR]
            offsets = [(0, 0)] * len(tokenizer.opening) + offsets + [(0, 0)]
            sources.append(Source(joined[:-1], texts, offsets, extra_words, cut))
        return sources

    def _encode(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenizer.encode([self.stand_ins.writable(text) for text in texts])

    def _segments(self, record: Record) -> list[str]:
        features = self.features
        if features.target == "span":
            return [record.article]
        if features.source == "article":
            texts = [record.article]
        elif features.source == "lead_and_passage":
            texts = [self._passage(record)]
        elif features.source == "chosen_sentences":
            texts = [self._shortened(record.article)]
        elif features.needs_extracts:
            from kh_jax.extractive.methods import extract

            texts = list(record.extracts or extract(record.article, language=features.language))
            if features.source == "joined_extracts":
                texts = [" ".join(texts)]
        else:
            from kh_jax.text.sentences import split_sentences

            texts = split_sentences(record.article, features.language)[
                : None if features.hierarchical else 1
            ] or [""]
        return [features.source_prefix + " ".join(text.split()) for text in texts[: features.segments]]

    def _passage(self, record: Record) -> str:
        """It follows the record's first keyphrase, which the article may spell otherwise."""
        article = record.article
        if self.noise.enabled or not record.keyphrases:
            return article
        phrase = _as_in(article, record.keyphrases[0], self.features.language)

        def count(text: str) -> int:
            return len(self._encode([text])[0])

        return lead_and_passage(article, phrase, self._room - self._prefix_tokens, count)

    def passage_alone(self, article: str, keyphrase: str) -> str | None:
        """The article from where the keyphrase's passage starts, or None if it brings no passage."""
        if self.features.source != "lead_and_passage":
            return None
        read = self._passage(Record("", article, keyphrases=(keyphrase,)))
        rests = (read[gap.end() :] for gap in re.finditer(r" \.\.\. ", read))
        return None if read == article else next(filter(article.endswith, rests), None)

    def _shortened(self, article: str) -> str:
        from kh_jax.extractive.shorten import shorten

        def fits(text: str) -> bool:
            text = self.features.source_prefix + " ".join(text.split())
            return len(self._encode([text[: self._room * _CHARACTERS_PER_TOKEN]])[0]) < self._room

        return shorten(article, fits, self.features.language)

    def _extend(
        self, ids: list[int], offsets: list[tuple[int, int]], text: str, extra_words: list[str], grow: bool
    ) -> list[int]:
        extended = []
        for id_, (start, end) in zip(ids, offsets, strict=True):
            if id_ == self.tokenizer.unknown:
                word = self.tokenizer.normalize(text[start:end]).strip()
                if grow and word not in extra_words:
                    extra_words.append(word)
                if word in extra_words:
                    id_ = self.tokenizer.size + extra_words.index(word)
            extended.append(id_)
        return extended

    def written(self, text: str, source: Source) -> list[int]:
        """The ids with which a model writes `text` for this article. They may hold the unknown token."""
        text = " ".join(text.split())
        if not self.features.extended_vocabulary:
            return self._encode([text])[0]
        ids, offsets = self.tokenizer.encode_with_offsets([text])[0]
        return self._extend(ids, offsets, text, source.extra_words, grow=False)

    def keyphrases(self, phrases: Sequence[str]) -> list[list[int]]:
        """The ids with which a model reads each keyphrase."""
        template = self.features.keyphrase_template
        encoded = self._encode(template.replace("{}", " ".join(text.split())) for text in phrases)
        if self.features.first_pieces_only:
            encoded = list(map(self.tokenizer.first_pieces, encoded))
        elif (opening := self.tokenizer.opening) and self.features.keyphrase_length > 2:
            # [CLS] and [SEP] give attention somewhere to rest when no word of the phrase is to the point.
            room = self.features.keyphrase_length - 2
            encoded = [ids and [*opening, *ids[:room], self.tokenizer.end] for ids in encoded]
        # For no phrase, attention gets one token to read. Padding alone would differ with its length.
        encoded = [
            ids if ids or text else [self.tokenizer.end] for ids, text in zip(encoded, phrases, strict=True)
        ]
        return [ids[: self.features.keyphrase_length] for ids in encoded]

    def examples(self, records: Sequence[Record], counts: Counter[str]) -> list[Example]:
        """Training examples. What was cut or left out is added to `counts`."""
        return [example for _, example in self.with_examples(records, counts)]

    def with_examples(
        self, records: Sequence[Record], counts: Counter[str]
    ) -> Iterator[tuple[Record, Example]]:
        for record, source in zip(records, self.sources(records), strict=True):
            counts["rows"] += 1
            if found := other_language(record.article, self.features.language):
                counts[f"{OTHER_LANGUAGE}{found}"] += 1
            counts["unwritable_rows"] += (
                self.stand_ins.lacking_share(record.headline + record.article[:200]) > 0.5
            )
            if (extra := self._extra_features(record, source, counts)) is None:
                continue
            example = (
                self._unlabelled(source, counts)
                if self.noise.enabled
                else self._labelled(record, source, counts)
            )
            if example is not None:
                counts["cut_sources"] += source.cut
                yield record, {"inputs": source.ids, **example, **extra}

    def _extra_features(self, record: Record, source: Source, counts: Counter[str]) -> Example | None:
        """A record's weight is always among them, so that no objective can lose it. None leaves the row
        out."""
        columns = record.columns
        if not columns.keys() >= {*self.extra.tokens, *self.extra.floats} - {WEIGHT}:
            counts["no_feature"] += 1
            return None
        found: Example = {
            name: self.closed(self.written(columns[name], source)) for name in self.extra.tokens
        }
        for name in columns.keys() & {WEIGHT, *self.extra.floats}:
            try:
                found[name] = (
                    parse_weight(columns[name]) if name == WEIGHT else parse_number(columns[name], name)
                )
            except BadCell as fault:
                raise UserError(
                    f"The example {record.id} cannot be used: {fault} ({columns[name][:40]!r})."
                ) from None
        if found.get(WEIGHT) == 0:
            counts["zero_weight"] += 1
            return None
        return found

    def closed(self, ids: list[int], length: int | None = None) -> list[int]:
        """A target. One that is cut gets no end token, or the model would learn to stop in mid-word."""
        return [*ids, self.tokenizer.end][: length or self.features.target_length]

    def _unlabelled(self, source: Source, counts: Counter[str]) -> Example | None:
        """A keyphrase could give the masked text away, so the example has the empty one."""
        first = len(self.tokenizer.opening) + len(self._encode([self.features.source_prefix])[0]) * bool(
            self.features.source_prefix
        )
        ends = [place for place, id_ in enumerate([*source.ids, SEPARATOR]) if id_ == SEPARATOR]
        ranges = [(start + 1 + first, end - 1) for start, end in zip([-1, *ends], ends, strict=False)]
        if self.noise.method == "lead_sentence" and not self.features.hierarchical:
            ranges = self._sentence_ranges(source.texts[0], *ranges[0])
        example = denoising.unmasked_example(ranges, self.noise, self.features)
        if example is None:
            counts["nothing_to_mask"] += 1
            return None
        return example | {"keyphrases": self.keyphrases([""])[0], "targets": []}

    def _sentence_ranges(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The positions of the first sentences in a flat source. One that the source's end cuts comes
        last."""
        from kh_jax.text.sentences import split_sentences

        text = text.removeprefix(self.features.source_prefix)[: self._room * _CHARACTERS_PER_TOKEN]
        sentences = split_sentences(text, self.features.language)[: self.noise.lead_sentences + 1]
        # Each is tokenised with the text before it, since a token may depend on what precedes it.
        stops = itertools.accumulate(
            sentences, lambda stop, each: text.find(each, stop) + len(each), initial=0
        )
        heads = self._encode(self.features.source_prefix + text[:stop] for stop in list(stops)[1:])
        bounds = [start, *(min(end, len(self.tokenizer.opening) + len(ids)) for ids in heads)]
        return [(first, last) for first, last in itertools.pairwise(bounds) if first < last]

    def _labelled(self, record: Record, source: Source, counts: Counter[str]) -> Example | None:
        features = self.features
        is_partial = not features.hierarchical and (source.cut or features.source != "article")
        needs_text = features.least_support or (is_partial and (record.keyphrases or features.found_share))
        read = self._read(source) if needs_text else record.article
        # A keyphrase that stands only in the unread part of the article would teach the model to invent.
        phrases = [
            phrase
            for phrase in record.keyphrases
            if not is_partial or self._holds(read, phrase) or not self._holds(record.article, phrase)
        ]
        if record.keyphrases and features.target != "headline" and record.keyphrases[0] not in phrases:
            counts["lost_spans"] += 1
            return None
        if (targets := self._targets(record, source, read, counts)) is None:
            return None
        if record.keyphrases and not phrases:
            counts["unread_keyphrases"] += 1
            phrases = [""]
        alternatives = self._alternatives(read if is_partial else record.article)
        choices = [*filter(None, self.keyphrases(phrases)), *alternatives]
        return {"keyphrases": [id_ for ids in choices for id_ in (*ids, SEPARATOR)][:-1], "targets": targets}

    def _holds(self, text: str, phrase: str) -> bool:
        return phrase in text or contains_phrase(text, phrase, self.features.language)

    def _alternatives(self, text: str) -> list[list[int]]:
        """What training may read in place of the record's own keyphrases. An empty entry sets these apart;
        then comes the absent phrase, and then those found in `text`."""
        features = self.features
        if not features.found_share + features.absent_share:
            return []
        ranked = (
            rank_phrases(text, self._idf, lead_bias=1.0, language=features.language)
            if features.found_share
            else []
        )
        return [
            [],
            *filter(None, self.keyphrases(["", *choose_different(ranked, _FOUND, features.language)])),
        ]

    def _read(self, source: Source) -> str:
        """The text that the model sees, to the nearest word."""
        if not source.cut:
            return " ".join(source.texts)
        encoded = self.tokenizer.encode_with_offsets(
            [text[: self._room * _CHARACTERS_PER_TOKEN] for text in source.texts]
        )
        ends = [offsets[self._room][1] if len(offsets) > self._room else None for _, offsets in encoded]
        return " ".join(text[:end] for text, end in zip(source.texts, ends, strict=True))

    def _targets(self, record: Record, source: Source, read: str, counts: Counter[str]) -> list[int] | None:
        features = self.features
        text = record.headline if features.target == "headline" else next(iter(record.keyphrases), "")
        if not text:
            counts["no_target"] += 1
            return None
        if features.target == "span":
            from kh_jax.keyphrases.spans import find_span

            span = find_span(record.article, text, np.array(source.offsets))
            counts["lost_spans"] += span is None
            return list(span) if span else None
        if features.least_support and not is_supported(text, read, features.least_support, features.language):
            counts["unsupported"] += 1
            return None
        ids = self.written(text, source)
        counts["unwritable_targets"] += self.tokenizer.unknown in ids
        counts["cut_targets"] += len(ids) >= features.target_length
        return self.closed(ids)


def _as_in(article: str, phrase: str, language: str) -> str:
    """The article's own spelling of the phrase, or else of the phrase's word that it has least often."""
    is_plain = (phrase[:1] + phrase[-1:]).isalnum() and f" {phrase} " in article  # It spares compiling.
    if is_plain or re.search(rf"\b{re.escape(phrase)}\b", article):
        return phrase
    if span := find_phrase(article, phrase, language, skip_stop_words=True):
        return article[slice(*span)]
    forms = [forms_in(article, part, language) for part in (phrase, *content_words(phrase, language))]
    return (forms[0] or min(filter(None, forms), key=len, default=[phrase]))[0]


def split_segments(ids: np.ndarray) -> list[np.ndarray]:
    """Undoes joining with `SEPARATOR`."""
    ends = np.flatnonzero(ids == SEPARATOR).tolist()
    return [ids[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(ids)], strict=True)]


def pad_rows(rows: Sequence[Sequence[int] | np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Packs ragged ids into [row, length] or, cut at separators, [row, segment, length]. Padding is -1."""
    padded = np.full(shape, -1, np.int32)
    for place, row in zip(padded, rows, strict=False):
        if len(shape) == 3:
            place[:] = pad_rows(split_segments(np.asarray(row)), shape[1:])
        else:
            place[: len(row)] = row
    return padded
