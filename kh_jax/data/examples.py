"""Turns records into training examples, and drops the records that would teach a model the wrong thing.

An example holds the source's ids, the keyphrases that training may choose from, the targets, and any further
features that the objective needs. The token cache stores these examples.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kh_jax.config.sections import Denoising, Features
from kh_jax.data import denoising
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.features import CHARACTERS_PER_TOKEN, SEPARATOR, Featurizer, Source
from kh_jax.errors import UserError
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.spans import find_span
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.metrics.faithfulness import is_supported
from kh_jax.reading.extra_columns import BadCell, parse_number, parse_weight
from kh_jax.reading.record import WEIGHT, Record
from kh_jax.text.detection import detect_other_language
from kh_jax.text.sentences import split_sentences
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.words import contains_phrase

# The number of TF-IDF keyphrases that are cached with each example. Training replaces the record's keyphrase
# by one of them in a fraction `Features.found_share` of the examples.
_TFIDF_KEYPHRASES = 5
# Articles that are not in `Features.language` are counted under this prefix followed by their language.
OTHER_LANGUAGE_PREFIX = "language "

# Maps feature names to lists of ids for token features, and to numbers for float features.
Example = dict[str, Any]


class TrainingFeaturizer(Featurizer):
    """A `Featurizer` that also makes whole training examples.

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
        super().__init__(features, tokenizer)
        self.extra, self.noise, self._idf = extra or ExtraFeatures(), noise or Denoising(), idf or Idf.empty()

    def _lead_and_passage(self, record: Record) -> str:
        # Denoising gives the model no keyphrase, so it has no passage either.
        return record.article if self.noise.enabled else super()._lead_and_passage(record)

    def records_with_examples(
        self, records: Sequence[Record], counts: Counter[str]
    ) -> Iterator[tuple[Record, Example]]:
        """Yields each record that is kept with its training example, and adds what was truncated or dropped
        to `counts`.

        `training.messages` has the sentences that report these counts. "Unwritable" text has characters or
        words that the tokenizer lacks, and an "unread" keyphrase lies outside the text that the model sees.
        """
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
        text = text.removeprefix(self.features.source_prefix)[: self._max_text_tokens * CHARACTERS_PER_TOKEN]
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
            [text[: self._max_text_tokens * CHARACTERS_PER_TOKEN] for text in source.texts]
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
            span = find_span(record.article, text, np.array(source.offsets), features.language)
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
