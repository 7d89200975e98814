"""From records to token ids. Training and inference both go through here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Features
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.metrics.faithfulness import is_supported
from kh_jax.reading.record import Record
from kh_jax.text.stand_ins import StandIns
from kh_jax.text.tokenizer import Encoded, Tokenizer

# Stands between the segments of a source, and between a record's keyphrases.
SEPARATOR = -1
# No tokenizer averages this many characters a token, so text beyond it would be cut anyway.
_CHARACTERS_PER_TOKEN = 16
_FOUND = 5


class Source(NamedTuple):
    """`texts` are the segments that were read. `offsets` place a flat source's tokens in its text, where a
    model needs that. `extra_words` are the words that an extended vocabulary adds for this article."""

    ids: list[int]
    texts: list[str]
    offsets: list[tuple[int, int]]
    extra_words: list[str]
    cut: bool


class Featurizer:
    """`idf` is for `Features.found_share`."""

    def __init__(self, features: Features, tokenizer: Tokenizer, idf: Idf | None = None) -> None:
        self.features, self.tokenizer, self._idf = features, tokenizer, idf or Idf.empty()
        self.stand_ins = StandIns(tokenizer)
        self._room = features.source_length - len(tokenizer.opening) - 1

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
            encoded = [[id_ for id_ in ids if self.tokenizer.piece(id_).startswith(" ")] for ids in encoded]
        elif (opening := self.tokenizer.opening) and self.features.keyphrase_length > 2:
            # [CLS] and [SEP] give attention somewhere to rest when no word of the phrase is to the point.
            room = self.features.keyphrase_length - 2
            encoded = [ids and [*opening, *ids[:room], self.tokenizer.end] for ids in encoded]
        # For no phrase, attention gets one token to read. Padding alone would differ with its length.
        encoded = [
            ids if ids or text else [self.tokenizer.end] for ids, text in zip(encoded, phrases, strict=True)
        ]
        return [ids[: self.features.keyphrase_length] for ids in encoded]

    def examples(self, records: Sequence[Record], counts: Counter[str]) -> list[dict[str, list[int]]]:
        """Training examples. What was cut or left out is added to `counts`."""
        return [example for _, example in self.with_examples(records, counts)]

    def with_examples(
        self, records: Sequence[Record], counts: Counter[str]
    ) -> Iterator[tuple[Record, dict[str, list[int]]]]:
        for record, source in zip(records, self.sources(records), strict=True):
            counts["rows"] += 1
            counts["unwritable_rows"] += (
                self.stand_ins.lacking_share(record.headline + record.article[:200]) > 0.5
            )
            targets = self._targets(record, source, counts)
            if targets is None:
                continue
            counts["cut_sources"] += source.cut
            choices = [*filter(None, self.keyphrases(record.keyphrases)), *self._alternatives(record)]
            phrases = [id_ for ids in choices for id_ in (*ids, SEPARATOR)]
            yield record, {"inputs": source.ids, "keyphrases": phrases[:-1], "targets": targets}

    def _alternatives(self, record: Record) -> list[list[int]]:
        """What training may read in place of the record's own keyphrases. An empty entry sets these apart;
        then comes the absent phrase, and then the found ones."""
        features = self.features
        if not features.found_share + features.absent_share:
            return []
        ranked = (
            rank_phrases(record.article, self._idf, lead_bias=1.0, language=features.language)
            if features.found_share
            else []
        )
        return [
            [],
            *filter(None, self.keyphrases(["", *choose_different(ranked, _FOUND, features.language)])),
        ]

    def _read(self, source: Source) -> str:
        """The text that the model sees, to the nearest word."""
        encoded = self.tokenizer.encode_with_offsets(
            [text[: self._room * _CHARACTERS_PER_TOKEN] for text in source.texts]
        )
        ends = [offsets[self._room][1] if len(offsets) > self._room else None for _, offsets in encoded]
        return " ".join(text[:end] for text, end in zip(source.texts, ends, strict=True))

    def _targets(self, record: Record, source: Source, counts: Counter[str]) -> list[int] | None:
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
        if features.least_support and not is_supported(
            text, self._read(source), features.least_support, features.language
        ):
            counts["unsupported"] += 1
            return None
        ids = self.written(text, source)
        counts["unwritable_targets"] += self.tokenizer.unknown in ids
        counts["cut_targets"] += len(ids) >= features.target_length
        return [*ids[: features.target_length - 1], self.tokenizer.end]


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
