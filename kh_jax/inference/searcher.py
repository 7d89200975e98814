"""Connects beam search to a model and to text.

`Searcher` turns jobs into padded arrays, runs the compiled search on them, and detokenises the hypotheses.
"""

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
from kh_jax.devices.threads import prefetch
from kh_jax.errors import UserError
from kh_jax.inference import shapes
from kh_jax.inference.memory_estimate import search_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.saved_model import SavedModel
from kh_jax.metrics.faithfulness import article_numbers
from kh_jax.metrics.form import repeatable_words
from kh_jax.models.interface import Generator, Step, Tree, Vocabulary
from kh_jax.reading.record import Record
from kh_jax.text.detokenize import refill_digits, restore
from kh_jax.text.house_style import convert_case
from kh_jax.text.words import fold, upper, words


class Hypothesis(NamedTuple):
    text: str
    score: float
    tokens: tuple[int, ...]


@dataclass
class Job:
    """The search for one article.

    It has one group of beams for each of `phrases`, in which None means no keyphrase. `banned` collects the
    tokens with which an earlier attempt wrote a banned word, or a number or quotation that the article lacks.
    """

    article: str
    source: Source
    phrases: Sequence[str | None]
    phrases_from_user: bool = False
    banned: set[int] = field(default_factory=set)


class _Row(NamedTuple):
    """One row of a batch: a job, with as many of its keyphrases (`groups`) as the shape has room for."""

    job_index: int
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
) -> beam_search.Hypotheses:
    """Encodes a batch of articles and runs beam search on it. `bind()` returns the model.

    `inputs` is [batch, ...] and `keyphrases` is [batch, group, token]. If each keyphrase has its own source,
    `inputs` is instead a tuple of one array [batch, group, source]. The group axis is then folded into the
    batch axis, so that each keyphrase is searched as if it were an article.
    """
    if isinstance(inputs, tuple):
        batch_shape = request.active.shape
        sources, keyphrases, phrases, active, seeds = jax.tree.map(
            lambda x: x.reshape(-1, 1, *x.shape[2:]),
            (*inputs, keyphrases, request.phrases, request.active, request.seeds),
        )
        banned, repeatable = (jnp.repeat(x, shape.groups, 0) for x in (request.banned, request.repeatable))
        request, shape = (
            beam_search.Request(phrases, active, banned, seeds, repeatable),
            shape._replace(groups=1),
        )
        hypotheses = search_articles(
            bind, sources[:, 0], keyphrases, request, table, rules, vocabulary=vocabulary, shape=shape
        )
        return jax.tree.map(lambda x: x.reshape(*batch_shape, *x.shape[2:]), hypotheses)
    model = bind()
    memory = model.condition(model.encode(inputs), keyphrases)
    cache = model.start(memory, *shape)

    def step(memory: Tree, *arguments: Any) -> Step:
        return bind().step(memory, *arguments)

    def take_rows(cache: Tree, rows: jax.Array) -> tuple[beam_search.StepFunction, Tree]:
        kept_memory, cache = model.take_rows(memory, cache, rows)
        return functools.partial(step, kept_memory), cache

    return beam_search.search(
        functools.partial(step, memory),
        cache,
        request,
        table,
        rules,
        vocabulary,
        shape.beams,
        shape.length,
        # With `take_rows`, the search halves its batch once half of the rows have finished. That compiles a
        # second loop, which is worth the time only for a large batch.
        take_rows if model.can_take_rows and len(inputs) >= shapes.MIN_BATCHED_ARTICLES else None,
    )


class Searcher:
    """Runs beam search with one model on this host's devices."""

    def __init__(self, saved: SavedModel, dtype: str = "auto") -> None:
        self.runner, self.tokenizer = Runner(saved, dtype), saved.tokenizer
        self.table = make_table(saved.tokenizer, self.runner.vocabulary.size, self.runner.features.language)
        # Stand-ins are ASCII substitutes for characters that the tokenizer lacks. `respell` undoes them.
        self._stand_ins = self.runner.featurizer.stand_ins
        self._with_stand_ins = functools.lru_cache(8)(self._stand_ins.substitute)
        self._reads_keyphrase = saved.config.model.reads_keyphrase
        self._search = self.runner.jit_loop(search_articles, static=("vocabulary", "shape"))
        self._device_table = functools.cache(self._make_device_table)

    def spellings(self, phrase: str, source: Source, decoding: Decoding) -> list[list[int]]:
        """Returns the token ids of each capitalisation of the keyphrase that fits within the limits.

        It tries the phrase as given, with a capital first letter, in title case and in upper case. If none
        can be written, it raises a UserError that says why.
        """
        titled = " ".join(word[0].upper() + word[1:] for word in phrase.split())
        texts = dict.fromkeys([phrase, phrase[0].upper() + phrase[1:], titled, phrase.upper()])
        variants = list(
            dict.fromkeys(tuple(self.runner.featurizer.encode_target(text, source)) for text in texts)
        )
        if not variants[0] or self.tokenizer.unknown in variants[0]:
            unknown_words = [
                word
                for word in phrase.split()
                if self.tokenizer.unknown in self.runner.featurizer.encode_target(word, source)
            ]
            raise UserError(
                f"This model's tokenizer cannot write {' '.join(unknown_words) or phrase!r} in the keyphrase "
                f"{phrase!r}. Reword it, or pass --no-require-keyphrase."
            )
        limits = constraints.limits(decoding)
        costs = {
            ids: constraints.spelling_cost(ids, self.table)[0]
            for ids in variants
            if self.tokenizer.unknown not in ids
        }
        fitting = [list(ids) for ids, cost in costs.items() if (cost <= limits).all()]
        if not fitting:
            exceeded = int((costs[variants[0]] > limits)[::-1].argmax())
            limit = (
                f"{decoding.max_characters} characters",
                f"{decoding.max_words} words",
                f"{decoding.max_tokens} tokens",
                # Detokenising may join some of the keyphrase's words, so their number is uncertain.
                f"{decoding.min_words} to {decoding.max_words} words, since its words may be joined",
            )[exceeded]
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
        unbatched: bool = False,
    ) -> list[list[list[Hypothesis]]]:
        """Returns the hypotheses for each job and each of its keyphrases, best first.

        Each keyphrase has `beams` beams, and its search stops once its best `needed` hypotheses are final.
        `attempt` counts retries from 0, and each draws new samples. From attempt 1 on, the token after a
        keyphrase must start a word or end the headline. From attempt 2 on, `Decoding.polish` no longer blocks
        repeated words. With `unbatched`, jobs are decoded one per device, in `shapes.standard_shapes`.
        """
        max_phrases = max(len(job.phrases) for job in jobs)
        rows_by_shape: dict[shapes.Shape, list[_Row]] = {}
        for index, job in enumerate(jobs):
            count = len(job.phrases)
            shape = (
                shapes.for_one_article(count, beams, decoding)
                if unbatched
                else shapes.for_batch(max_phrases, beams, decoding)
            )
            for start in range(0, count, shape.groups):
                rows_by_shape.setdefault(shape, []).append(
                    _Row(index, job, range(count)[start : start + shape.groups])
                )
        runner, rules = self.runner, constraints.Rules.of(decoding, beams, needed)
        table = self._device_table(attempt > 0, decoding.polish and attempt < 2)

        def requests() -> Iterator[tuple[list[_Row], shapes.Shape, Any]]:
            for shape, shape_rows in rows_by_shape.items():
                article_bytes = functools.partial(
                    search_bytes, runner.abstract_model, runner.features, *shape
                )
                sources = [row.job.source for row in shape_rows]
                for indices, inputs in runner.batches(
                    sources, shape.groups * shape.beams, article_bytes, unbatched
                ):
                    batch = [shape_rows[index] for index in indices]
                    yield batch, shape, self._device_arrays(batch, inputs, shape, decoding, attempt)

        def search(
            request: tuple[list[_Row], shapes.Shape, Any],
        ) -> tuple[list[_Row], beam_search.Hypotheses]:
            batch, shape, arrays = request
            return batch, self._search(*arrays, table, rules, vocabulary=runner.vocabulary, shape=shape)

        # On a GPU, a while loop blocks the thread that launches it, so the search runs in its own thread.
        # Meanwhile this thread detokenises the previous batch and prepares the next.
        results: list[list[list[Hypothesis]]] = [[[] for _ in job.phrases] for job in jobs]
        for batch, hypotheses in prefetch(search, requests()):
            for row, tokens, scores in zip(batch, hypotheses.tokens, hypotheses.scores, strict=False):
                for offset, (group, phrase) in enumerate(zip(row.groups, row.phrases, strict=True)):
                    results[row.job_index][group] = [
                        self._hypothesis(ids, score, row.job, phrase, decoding)
                        for ids, score in zip(tokens[offset], scores[offset], strict=True)
                        if score > beam_search.NEG_INF
                    ]
        return results

    def warm_up_call(self, inputs: np.ndarray, shape: shapes.Shape, decoding: Decoding) -> Callable[[], Any]:
        """Returns a function that compiles the search for these shapes, by running it with no active rows."""
        return functools.partial(
            self._search,
            *self._device_arrays([], inputs, shape, decoding, 0),
            self._device_table(False, decoding.polish),
            constraints.Rules.of(decoding, 1, 1),
            vocabulary=self.runner.vocabulary,
            shape=shape,
        )

    def _make_device_table(self, require_new_word: bool, block_repeated_words: bool) -> TokenTable:
        table = (
            self.table._replace(at_word_boundary=self.table.starts_word) if require_new_word else self.table
        )
        return self.runner.replicate(
            table
            if block_repeated_words
            else table._replace(content_word=np.full_like(table.content_word, -1))
        )

    def keyphrase_ids(self, phrases: Sequence[Sequence[str | None]], shape: tuple[int, int]) -> np.ndarray:
        """Returns the ids [batch, group, token] of each row's keyphrases, for `shape` (batch, group)."""
        length = self.runner.features.keyphrase_length if self._reads_keyphrase else 1
        ids = np.full((*shape, length), -1, np.int32)
        for row, row_phrases in enumerate(phrases if self._reads_keyphrase else ()):
            ids[row] = pad_rows(
                self.runner.featurizer.keyphrases([p or "" for p in row_phrases]), ids.shape[1:]
            )
        return ids

    def _device_arrays(
        self, rows: Sequence[_Row], inputs: np.ndarray, shape: shapes.Shape, decoding: Decoding, attempt: int
    ) -> tuple[Any, Any, beam_search.Request]:
        """Returns a batch's inputs, keyphrases and request, sharded over the devices."""
        batch_shape = (len(inputs), shape.groups)
        active, seeds = np.zeros(batch_shape, bool), np.zeros(batch_shape, np.uint32)
        banned = np.tile(self.table.banned, (len(inputs), 1))
        repeatable, spellings = np.zeros_like(banned), []
        for index, row in enumerate(rows):
            job, count = row.job, len(row.groups)
            active[index, :count] = True
            # Seeding by the article's text makes samples independent of its position in the input.
            entropy = [decoding.seed, attempt, zlib.crc32(job.article.encode(errors="replace"))]
            seeds[index, :count] = np.random.SeedSequence(entropy).generate_state(row.groups.stop)[-count:]
            banned[index] = self.banned_tokens(job, decoding)
            repeatable[index, self._repeatable_tokens(job.article) if decoding.polish else []] = True
            required = row.phrases if decoding.require_keyphrase else ()
            spellings.append(
                [self.spellings(phrase, job.source, decoding) if phrase else [] for phrase in required]
            )
        phrases = constraints.pack_phrases(spellings, batch_shape, shape.length, self.table)
        keyphrases = self.keyphrase_ids([row.phrases for row in rows], batch_shape)
        request = beam_search.Request(phrases, active, banned, seeds, repeatable)
        has_passages = self.runner.features.source == "lead_and_passage"
        sources = (self._passages(rows, (*batch_shape, inputs.shape[1])),) if has_passages else inputs
        return self.runner.shard_batch((sources, keyphrases, request))

    def _passages(self, rows: Sequence[_Row], shape: tuple[int, int, int]) -> np.ndarray:
        """Returns the source ids [batch, group, source] that the model reads for each keyphrase."""
        ids = np.full(shape, -1, np.int32)
        for index, row in enumerate(rows):
            records = [Record("", row.job.article, keyphrases=(phrase or "",)) for phrase in row.phrases]
            sources = self.runner.featurizer.sources(records)
            ids[index] = pad_rows([source.ids[: shape[2]] for source in sources], shape[1:])
        return ids

    def _repeatable_tokens(self, article: str) -> list[int]:
        """Returns the tokens of the words that a headline may repeat, in each of the article's spellings."""
        language = self.runner.features.language
        allowed = repeatable_words(article, language)
        texts = [
            self._stand_ins.substitute(word)
            for word in set(words(article))
            if fold(word, language) in allowed
        ]
        return [id_ for ids in self.tokenizer.encode(texts) for id_ in ids]

    def banned_tokens(self, job: Job, decoding: Decoding) -> np.ndarray:
        """Returns a mask [token] of the tokens that the job's search may not use."""
        banned = self.table.banned.copy()
        if not decoding.allow_new_numbers:
            banned |= self.table.digits & ~self._input_tokens(job)
        banned[[id_ for id_ in job.banned if id_ < len(banned) - 1]] = True
        return banned

    def _input_tokens(self, job: Job) -> np.ndarray:
        """Returns a mask [token] of the tokens that occur in the source, in a keyphrase, or in any spelling
        of one of the article's numbers."""
        texts = [
            *sorted(article_numbers(job.article)),
            *map(self._stand_ins.substitute, filter(None, job.phrases)),
        ]
        ids = np.array([*job.source.ids, *(id_ for ids in self.tokenizer.encode(texts) for id_ in ids)])
        supported = np.zeros(len(self.table.digits), bool)
        supported[ids[(ids >= 0) & (ids < len(supported))]] = True
        return supported

    def _hypothesis(
        self, tokens: np.ndarray, score: float, job: Job, phrase: str | None, decoding: Decoding
    ) -> Hypothesis:
        """Detokenises one beam, and restores its digits, spacing, capitals and special characters."""
        ids, language = tuple(tokens[tokens >= 0].tolist()), self.runner.features.language
        text = self.tokenizer.decode(ids, job.source.extra_words)
        if decoding.refill_digits and self.tokenizer.masks_digits:
            text = refill_digits(text, f"{phrase or ''} {job.article}")
        if not self.tokenizer.keeps_spaces:
            article, keyphrase = self._with_stand_ins(job.article), self._stand_ins.substitute(phrase or "")
            text = restore(text, article, cased=self.tokenizer.cased, keyphrase=keyphrase)
        elif decoding.polish and text.partition(" ")[0].islower():
            text = upper(text[0], language) + text[1:]
        text = self._stand_ins.respell(text, job.article, phrase or "")
        return Hypothesis(convert_case(text, decoding.case, job.article, language), float(score), ids)
