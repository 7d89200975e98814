"""Runs the beam search on articles: text in, ranked texts out."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.data.features import Source, pad_rows
from kh_jax.decoding import beam_search, constraints
from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import TokenTable, make_table
from kh_jax.devices.prefetch import prefetch
from kh_jax.errors import UserError
from kh_jax.inference import shapes
from kh_jax.inference.footprint import search_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.saved_model import SavedModel
from kh_jax.metrics.faithfulness import article_numbers
from kh_jax.metrics.form import repeatable_words
from kh_jax.models.interface import Generator, Step, Tree, Vocabulary
from kh_jax.reading.record import Record
from kh_jax.text.detokenize import refill_digits, restore
from kh_jax.text.house_style import in_case
from kh_jax.text.words import fold, upper, words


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


class _Row(NamedTuple):
    """A row of a batch: a job, or those of its keyphrases that the shape has room for."""

    number: int
    job: Job
    groups: range

    @property
    def phrases(self) -> Sequence[str | None]:
        return self.job.phrases[self.groups.start : self.groups.stop]


def search_articles(
    bind: Callable[[], Generator],
    inputs: Any,
    keyphrases: Any,
    request: beam_search.Request,
    table: TokenTable,
    rules: constraints.Rules,
    *,
    vocabulary: Vocabulary,
    shape: shapes.Shape,
) -> beam_search.Found:
    """`bind()` gives the model. `inputs` are [batch, ...]. If they are a tuple of one array [batch, group,
    source], each keyphrase has a source of its own, and is searched as if it were an article."""
    if isinstance(inputs, tuple):
        sides = request.active.shape
        sources, keyphrases, phrases, active, seeds = jax.tree.map(
            lambda x: x.reshape(-1, 1, *x.shape[2:]),
            (*inputs, keyphrases, request.phrases, request.active, request.seeds),
        )
        banned, repeatable = (jnp.repeat(x, shape.groups, 0) for x in (request.banned, request.repeatable))
        request, shape = (
            beam_search.Request(phrases, active, banned, seeds, repeatable),
            shape._replace(groups=1),
        )
        found = search_articles(
            bind, sources[:, 0], keyphrases, request, table, rules, vocabulary=vocabulary, shape=shape
        )
        return jax.tree.map(lambda x: x.reshape(*sides, *x.shape[2:]), found)
    model = bind()
    memory = model.condition(model.encode(inputs), keyphrases)
    cache = model.start(memory, *shape)

    def step(memory: Tree, *arguments: Any) -> Step:
        return bind().step(memory, *arguments)

    def take_rows(cache: Tree, rows: jax.Array) -> tuple[beam_search.StepFunction, Tree]:
        fewer, cache = model.take_rows(memory, cache, rows)
        return functools.partial(step, fewer), cache

    return beam_search.search(
        functools.partial(step, memory),
        cache,
        request,
        table,
        rules,
        vocabulary,
        shape.beams,
        shape.length,
        # Only a batch repays compiling the second loop.
        take_rows if model.can_take_rows and len(inputs) >= shapes.FEW else None,
    )


class Searcher:
    def __init__(self, saved: SavedModel, dtype: str = "auto") -> None:
        self.runner, self.tokenizer = Runner(saved, dtype), saved.tokenizer
        self.table = make_table(saved.tokenizer, self.runner.vocabulary.size, self.runner.features.language)
        self._stand_ins = self.runner.featurizer.stand_ins
        self._writable = functools.lru_cache(8)(self._stand_ins.writable)
        self._reads_keyphrase = saved.config.model.reads_keyphrase
        self._search = self.runner.jit_loop(search_articles, static=("vocabulary", "shape"))
        self._table_on_devices = functools.cache(self._table_for)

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
        self,
        jobs: Sequence[Job],
        decoding: Decoding,
        beams: int,
        needed: int,
        attempt: int = 0,
        few: bool = False,
    ) -> list[list[list[Hypothesis]]]:
        """Hypotheses by job and group, best first. After the first `attempt`, a keyphrase must be followed by
        a new word or the end, and sampling draws anew. After the second, `polish` lets a word come twice.
        `few` jobs go one by one, in the usual shapes."""
        most = max(len(job.phrases) for job in jobs)
        rows: dict[shapes.Shape, list[_Row]] = {}
        for number, job in enumerate(jobs):
            count = len(job.phrases)
            shape = shapes.for_one(count, beams, decoding) if few else shapes.for_many(most, beams, decoding)
            for first in range(0, count, shape.groups):
                rows.setdefault(shape, []).append(
                    _Row(number, job, range(count)[first : first + shape.groups])
                )
        runner, rules = self.runner, constraints.Rules.of(decoding, beams, needed)
        table = self._table_on_devices(attempt > 0, decoding.polish and attempt < 2)

        def requests() -> Iterator[tuple[list[_Row], shapes.Shape, Any]]:
            for shape, own in rows.items():
                size = functools.partial(search_bytes, runner.abstract_model, runner.features, *shape)
                sources = [row.job.source for row in own]
                for numbers, inputs in runner.batches(sources, shape.groups * shape.beams, size, few):
                    batch = [own[number] for number in numbers]
                    yield batch, shape, self._arrays(batch, inputs, shape, decoding, attempt)

        def search(request: tuple[list[_Row], shapes.Shape, Any]) -> tuple[list[_Row], beam_search.Found]:
            batch, shape, arrays = request
            return batch, self._search(*arrays, table, rules, vocabulary=runner.vocabulary, shape=shape)

        # A GPU's loop holds the thread that starts it, so the search gets its own. Meanwhile this one turns
        # the last batch into text, and makes the next.
        results: list[list[list[Hypothesis]]] = [[[] for _ in job.phrases] for job in jobs]
        for batch, found in prefetch(search, requests()):
            for row, tokens, scores in zip(batch, found.tokens, found.scores, strict=False):
                for place, (group, phrase) in enumerate(zip(row.groups, row.phrases, strict=True)):
                    results[row.number][group] = [
                        self._hypothesis(ids, score, row.job, phrase, decoding)
                        for ids, score in zip(tokens[place], scores[place], strict=True)
                        if score > beam_search.DEAD
                    ]
        return results

    def warm_up(self, inputs: np.ndarray, shape: shapes.Shape, decoding: Decoding) -> Callable[[], Any]:
        """A search with nothing to find, which leaves its program compiled."""
        return functools.partial(
            self._search,
            *self._arrays([], inputs, shape, decoding, 0),
            self._table_on_devices(False, decoding.polish),
            constraints.Rules.of(decoding, 1, 1),
            vocabulary=self.runner.vocabulary,
            shape=shape,
        )

    def _table_for(self, whole_words: bool, no_word_twice: bool) -> TokenTable:
        table = self.table._replace(closes=self.table.opens_word) if whole_words else self.table
        return self.runner.replicate(
            table if no_word_twice else table._replace(content=np.full_like(table.content, -1))
        )

    def keyphrase_ids(self, phrases: Sequence[Sequence[str | None]], shape: tuple[int, int]) -> np.ndarray:
        length = self.runner.features.keyphrase_length if self._reads_keyphrase else 1
        ids = np.full((*shape, length), -1, np.int32)
        for row, own in enumerate(phrases if self._reads_keyphrase else ()):
            ids[row] = pad_rows(self.runner.featurizer.keyphrases([p or "" for p in own]), ids.shape[1:])
        return ids

    def _arrays(
        self, rows: Sequence[_Row], inputs: np.ndarray, shape: shapes.Shape, decoding: Decoding, attempt: int
    ) -> tuple[Any, Any, beam_search.Request]:
        """A batch's inputs, keyphrases and request, on the devices."""
        sides = (len(inputs), shape.groups)
        active, seeds = np.zeros(sides, bool), np.zeros(sides, np.uint32)
        banned = np.tile(self.table.banned, (len(inputs), 1))
        repeatable, spellings = np.zeros_like(banned), []
        for place, row in enumerate(rows):
            job, count = row.job, len(row.groups)
            active[place, :count] = True
            # Seeded by the article, so that a sample does not depend on the article's place in the input.
            entropy = [decoding.seed, attempt, zlib.crc32(job.article.encode(errors="replace"))]
            seeds[place, :count] = np.random.SeedSequence(entropy).generate_state(row.groups.stop)[-count:]
            banned[place] = self.banned_tokens(job, decoding)
            repeatable[place, self._repeatable_tokens(job.article) if decoding.polish else []] = True
            required = row.phrases if decoding.require_keyphrase else ()
            spellings.append(
                [self.spellings(phrase, job.source, decoding) if phrase else [] for phrase in required]
            )
        phrases = constraints.pack_phrases(spellings, sides, shape.length, self.table)
        keyphrases = self.keyphrase_ids([row.phrases for row in rows], sides)
        request = beam_search.Request(phrases, active, banned, seeds, repeatable)
        has_passages = self.runner.features.source == "lead_and_passage"
        sources = (self._passages(rows, (*sides, inputs.shape[1])),) if has_passages else inputs
        return self.runner.split((sources, keyphrases, request))

    def _passages(self, rows: Sequence[_Row], shape: tuple[int, int, int]) -> np.ndarray:
        """[batch, group, source]: the ids that are read for each keyphrase."""
        ids = np.full(shape, -1, np.int32)
        for place, row in enumerate(rows):
            records = [Record("", row.job.article, keyphrases=(phrase or "",)) for phrase in row.phrases]
            sources = self.runner.featurizer.sources(records)
            ids[place] = pad_rows([source.ids[: shape[2]] for source in sources], shape[1:])
        return ids

    def _repeatable_tokens(self, article: str) -> list[int]:
        """The tokens of the words that a headline may repeat, in each of the article's spellings."""
        language = self.runner.features.language
        allowed = repeatable_words(article, language)
        texts = [
            self._stand_ins.writable(word) for word in set(words(article)) if fold(word, language) in allowed
        ]
        return [id_ for ids in self.tokenizer.encode(texts) for id_ in ids]

    def banned_tokens(self, job: Job, decoding: Decoding) -> np.ndarray:
        banned = self.table.banned.copy()
        if not decoding.allow_new_numbers:
            banned |= self.table.digits & ~self._supported_tokens(job)
        banned[[id_ for id_ in job.banned if id_ < len(banned) - 1]] = True
        return banned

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
        ids, language = tuple(tokens[tokens >= 0].tolist()), self.runner.features.language
        text = self.tokenizer.decode(ids, job.source.extra_words)
        if decoding.refill_digits and self.tokenizer.masks_digits:
            text = refill_digits(text, f"{phrase or ''} {job.article}")
        if not self.tokenizer.keeps_spaces:
            article, keyphrase = self._writable(job.article), self._stand_ins.writable(phrase or "")
            text = restore(text, article, cased=self.tokenizer.cased, keyphrase=keyphrase)
        elif decoding.polish and text.partition(" ")[0].islower():
            text = upper(text[0], language) + text[1:]
        text = self._stand_ins.respell(text, job.article, phrase or "")
        return Hypothesis(in_case(text, decoding.case, job.article, language), float(score), ids)
