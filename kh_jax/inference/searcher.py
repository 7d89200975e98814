"""Runs the beam search on articles: text in, ranked texts out."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kh_jax.data.features import Source, pad_rows
from kh_jax.decoding import beam_search, constraints
from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import TokenTable, make_table
from kh_jax.errors import UserError
from kh_jax.inference.footprint import search_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.saved_model import SavedModel
from kh_jax.metrics.faithfulness import article_numbers
from kh_jax.models.interface import Generator, Vocabulary
from kh_jax.overlap import ahead
from kh_jax.text.detokenize import refill_digits, restore
from kh_jax.text.house_style import in_case

_COMPILED = (
    "length_penalty",
    "max_tokens",
    "min_words",
    "max_words",
    "max_characters",
    "no_repeat_ngram",
    "polish",
    "diversity",
    "carry_diversity",
    "top_p",
)


class Hypothesis(NamedTuple):
    text: str
    score: float
    tokens: tuple[int, ...]


@dataclass
class Job:
    """One article's search. It has a group of beams for each of `phrases`, where None is no keyphrase.
    They are `given` if the user chose them. `banned` are tokens that an earlier try showed to be of no
    use."""

    article: str
    source: Source
    phrases: Sequence[str | None]
    given: bool = False
    banned: set[int] = field(default_factory=set)


def search_articles(
    model: Generator,
    inputs: Any,
    keyphrases: Any,
    request: beam_search.Request,
    table: TokenTable,
    *,
    vocabulary: Vocabulary,
    decoding: Decoding,
    beams: int,
    needed: int,
) -> beam_search.Found:
    memory = model.condition(model.encode(inputs), keyphrases)
    cache = model.start(memory, keyphrases.shape[1], beams, decoding.max_tokens)
    step = functools.partial(model.step, memory)
    return beam_search.search(step, cache, request, table, vocabulary, decoding, beams, needed)


class Searcher:
    def __init__(self, saved: SavedModel) -> None:
        self.runner, self.tokenizer = Runner(saved), saved.tokenizer
        self.table = make_table(saved.tokenizer, self.runner.vocabulary.size, self.runner.features.language)
        self._stand_ins = self.runner.featurizer.stand_ins
        self._writable = functools.lru_cache(8)(self._stand_ins.writable)
        self._reads_keyphrase = saved.config.model.reads_keyphrase
        self._search = self.runner.jit(search_articles, static=("vocabulary", "decoding", "beams", "needed"))

    def spellings(self, phrase: str, source: Source, decoding: Decoding) -> list[list[int]]:
        """The ways to write a keyphrase within the limits: as given, and with the capitals a headline may
        give it. A UserError says why there is none."""
        titled = " ".join(word[0].upper() + word[1:] for word in phrase.split())
        texts = dict.fromkeys([phrase, phrase[0].upper() + phrase[1:], titled, phrase.upper()])
        ways = list(dict.fromkeys(tuple(self.runner.featurizer.written(text, source)) for text in texts))
        if not ways[0] or self.tokenizer.unknown in ways[0]:
            lacking = [
                word
                for word in phrase.split()
                if self.tokenizer.unknown in self.runner.featurizer.written(word, source)
            ]
            raise UserError(
                f"This model's tokenizer cannot write {' '.join(lacking) or phrase!r} in the keyphrase "
                f"{phrase!r}. Reword it, or pass --no-require-keyphrase."
            )
        limits = constraints.limits(decoding)
        costs = {
            ids: constraints.spelling_cost(ids, self.table)[0]
            for ids in ways
            if self.tokenizer.unknown not in ids
        }
        fitting = [list(ids) for ids, cost in costs.items() if (cost <= limits).all()]
        if not fitting:
            over = int((costs[ways[0]] > limits)[::-1].argmax())
            limit = (
                f"{decoding.max_characters} characters",
                f"{decoding.max_words} words",
                f"{decoding.max_tokens} tokens",
                f"{decoding.min_words} to {decoding.max_words} words, since its own are hard to count",
            )[over]
            raise UserError(
                f"The keyphrase {phrase!r} does not fit in {limit}. Shorten it, or raise the limit."
            )
        return fitting

    def run(
        self, jobs: Sequence[Job], decoding: Decoding, groups: int, beams: int, needed: int, attempt: int = 0
    ) -> list[list[list[Hypothesis]]]:
        """Hypotheses by job and group, best first. After the first `attempt`, a keyphrase must be followed by
        a new word or the end, and sampling draws anew. After the second, `polish` lets a word come twice."""
        table = self.table._replace(closes=self.table.opens_word) if attempt else self.table
        if attempt > 1:
            table = table._replace(content=np.full_like(table.content, -1))
        # Settings that the compiled search does not read are left out, so that they cause no new compilation.
        rules = Decoding(**{name: getattr(decoding, name) for name in _COMPILED})
        runner, on_devices = self.runner, self.runner.replicate(table)
        size = functools.partial(
            search_bytes, runner.blueprint, runner.features, groups, beams, decoding.max_tokens
        )

        def requests() -> Iterator[tuple[list[int], Any]]:
            for numbers, inputs in runner.batches([job.source for job in jobs], groups * beams, size):
                batch, shape = [jobs[number] for number in numbers], (len(inputs), groups)
                request = self._request(batch, shape, decoding, attempt)
                yield numbers, runner.split((inputs, self.keyphrase_ids(batch, shape), request))

        def search(request: tuple[list[int], Any]) -> tuple[list[int], beam_search.Found]:
            settings = {"vocabulary": runner.vocabulary, "decoding": rules, "beams": beams, "needed": needed}
            return request[0], self._search(*request[1], on_devices, **settings)

        # A GPU's loop holds the thread that starts it, so the search gets its own. Meanwhile this one turns
        # the last batch into text, and makes the next.
        results: list[list[list[Hypothesis]]] = [[] for _ in jobs]
        for numbers, found in ahead(search, requests()):
            for number, tokens, scores in zip(numbers, found.tokens, found.scores, strict=False):
                results[number] = [
                    [
                        self._hypothesis(ids, score, jobs[number], phrase, decoding)
                        for ids, score in zip(tokens[group], scores[group], strict=True)
                        if score > beam_search.DEAD
                    ]
                    for group, phrase in enumerate(jobs[number].phrases)
                ]
        return results

    def keyphrase_ids(self, jobs: Sequence[Job], shape: tuple[int, int]) -> np.ndarray:
        length = self.runner.features.keyphrase_length if self._reads_keyphrase else 1
        ids = np.full((*shape, length), -1, np.int32)
        for row, job in enumerate(jobs if self._reads_keyphrase else ()):
            ids[row] = pad_rows(
                self.runner.featurizer.keyphrases([p or "" for p in job.phrases]), ids.shape[1:]
            )
        return ids

    def _request(
        self, jobs: Sequence[Job], shape: tuple[int, int], decoding: Decoding, attempt: int
    ) -> beam_search.Request:
        active, seeds = np.zeros(shape, bool), np.zeros(shape, np.uint32)
        banned = np.tile(self.table.banned, (shape[0], 1))
        spellings = []
        for row, job in enumerate(jobs):
            active[row, : len(job.phrases)] = True
            # Seeded by the article, so that a sample does not depend on the article's place in the input.
            entropy = [decoding.seed, attempt, zlib.crc32(job.article.encode(errors="replace"))]
            seeds[row] = np.random.SeedSequence(entropy).generate_state(shape[1])
            if not decoding.allow_new_numbers:
                banned[row] |= self.table.digits & ~self._supported_tokens(job)
            banned[row, [id_ for id_ in job.banned if id_ < banned.shape[1] - 1]] = True
            required = job.phrases if decoding.require_keyphrase else ()
            spellings.append(
                [self.spellings(phrase, job.source, decoding) if phrase else [] for phrase in required]
            )
        return beam_search.Request(
            constraints.pack_phrases(spellings, shape, self.table), active, banned, seeds
        )

    def _supported_tokens(self, job: Job) -> np.ndarray:
        """The tokens of the article, its keyphrases, and the other spellings of its numbers."""
        texts = [
            *sorted(article_numbers(job.article)),
            *map(self._stand_ins.writable, filter(None, job.phrases)),
        ]
        ids = np.array([*job.source.ids, *(id_ for ids in self.tokenizer.encode(texts) for id_ in ids)])
        supported = np.zeros(len(self.table.digits), bool)
        supported[ids[(ids >= 0) & (ids < len(supported))]] = True
        return supported

    def _hypothesis(
        self, tokens: np.ndarray, score: float, job: Job, phrase: str | None, decoding: Decoding
    ) -> Hypothesis:
        ids = tuple(tokens[tokens >= 0].tolist())
        text = self.tokenizer.decode(ids, job.source.extra_words)
        if decoding.refill_digits and self.tokenizer.masks_digits:
            text = refill_digits(text, f"{phrase or ''} {job.article}")
        if not self.tokenizer.keeps_spaces:
            article, keyphrase = self._writable(job.article), self._stand_ins.writable(phrase or "")
            text = restore(text, article, cased=self.tokenizer.cased, keyphrase=keyphrase)
        elif decoding.polish and text.partition(" ")[0].islower():
            text = text[0].upper() + text[1:]
        text = self._stand_ins.respell(text, job.article, phrase or "")
        return Hypothesis(in_case(text, decoding.case, job.article), float(score), ids)
