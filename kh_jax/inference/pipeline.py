"""The inference pipeline, which turns a stream of articles into headlines.

Records are read a chunk at a time, and each host takes a share of the chunk. For each article, the pipeline
tokenises the source and chooses keyphrases, which together make a `Job`. A `Writer` function then runs beam
search for each `Job` and selects its headlines. An article that cannot be processed gets an `Outcome` with an
error, so that one bad row does not stop the rest.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from kh_jax.data.features import Source
from kh_jax.decoding.settings import Decoding
from kh_jax.devices import hosts
from kh_jax.devices.threads import prefetch
from kh_jax.errors import UserError
from kh_jax.inference import judging, shapes
from kh_jax.inference.candidates import Headline
from kh_jax.inference.checker import Checker
from kh_jax.inference.finders import Finder, TfIdfFinder, default_finder, finds_keyphrases
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.ranking import MIN_PHRASES, SPARE_PHRASES, Selection
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.settings import override_decoding
from kh_jax.inference.writer import write
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import rank_phrases
from kh_jax.keyphrases.whole import whole_phrases
from kh_jax.metrics.form import inflected_occurrences
from kh_jax.reading.record import Record
from kh_jax.text.detection import language_error
from kh_jax.text.stand_ins import unencodable_message
from kh_jax.text.words import words

MAX_K = 50
# The number of articles that are read at a time, per host on CPUs and otherwise per accelerator.
_CHUNK_PER_CPU_HOST, _CHUNK_PER_ACCELERATOR = 128, 512
# The number of a chunk's articles, per device, that are tokenised and given keyphrases at a time.
_PREFETCH_SIZE = 256
# If a user's headline comes without a keyphrase, it is scored with the keyphrases that would be chosen for
# generating this many headlines.
_K_FOR_SCORING = 3

Writer = Callable[[Searcher, Checker | None, Sequence[Job], int, Decoding], list[Selection]]


class Outcome(NamedTuple):
    """The result for one article.

    `error` says why the article could not be processed. `why_fewer` says why an article that was processed
    has fewer headlines than were requested, or none.
    """

    headlines: list[Headline]
    error: str | None = None
    why_fewer: str | None = None

    def to_json(self) -> Any:
        return [vars(headline) for headline in self.headlines], self.error, self.why_fewer

    @classmethod
    def from_json(cls, stored: Any) -> "Outcome":
        rows: Iterator[dict[str, Any]] = (
            {name: tuple(x) if isinstance(x, list) else x for name, x in row.items()} for row in stored[0]
        )
        return cls([Headline(**row) for row in rows], *stored[1:])


class Pipeline:
    """A headline model on this host's devices, with its keyphrase finder and its checker.

    The checker is an entailment model that scores how well the article supports a headline. It is used only
    with `Decoding.check`.
    """

    def __init__(self, saved: SavedModel, finder: Finder | None = None, dtype: str = "auto") -> None:
        if finds_keyphrases(saved):
            raise UserError(
                "This model finds keyphrases and writes no headlines. Give it to `kh-jax keyphrases --run`."
            )
        self.saved, self.searcher = saved, Searcher(saved, dtype)
        self.finder, self._language = finder or default_finder(saved, dtype), saved.config.features.language
        self._likelihood = Likelihood(self.searcher.runner)
        self._load_checker = functools.cache(functools.partial(Checker, dtype=dtype))
        self._compiled: set[Any] = set()

    def checker(self, decoding: Decoding) -> Checker | None:
        return self._load_checker(self.saved.checker_location(decoding)) if decoding.check else None

    def warm_up(self, decoding: Decoding, articles: Sequence[str] | None = None) -> None:
        """Compiles the programs that a call with few articles needs.

        It covers the lengths of `articles`, or all lengths if that is None.
        """
        runner, checker = self.searcher.runner, self.checker(decoding)
        if articles is None:
            # Dummy articles of doubling lengths reach every length bucket.
            articles = [
                "news",
                *("news " * (1 << n) for n in range(6, runner.features.source_length.bit_length() + 1)),
            ]
        records = [Record("", article) for article in articles]
        standard = shapes.standard_shapes(decoding)
        # A shape gives a search's array sizes, with one group of beams per keyphrase. Without keyphrases only
        # the first shape, which has a single group, is needed.
        search_shapes = standard if self.uses_keyphrases(decoding) else standard[:1]
        calls: dict[Any, Callable[[], Any]] = {checker: checker.warm_up} if checker else {}
        for inputs in runner.empty_batches(len(source.ids) for source in runner.featurizer.sources(records)):
            for shape in search_shapes:
                if (key := (inputs.shape, shape, decoding.top_p is None)) not in self._compiled:
                    calls[key] = self.searcher.warm_up_call(inputs, shape, decoding)
            # The keyphrase finder may be a model too, with programs of its own to compile.
            calls[inputs.shape] = lambda: [self.finder.rank([record], 1) for record in records]
        # Launching programs from two threads can deadlock several devices, and abort the process on a GPU.
        in_parallel = jax.default_backend() == "cpu" and jax.local_device_count() == 1
        with concurrent.futures.ThreadPoolExecutor(None if in_parallel else 1) as pool:
            list(pool.map(lambda key: calls[key](), calls.keys() - self._compiled))
        self._compiled.update(calls)

    def settings(self, **changes: Any) -> Decoding:
        return override_decoding(self.saved.config, changes)

    def uses_keyphrases(self, decoding: Decoding) -> bool:
        return self.saved.config.model.reads_keyphrase or decoding.require_keyphrase

    def stream(
        self, records: Iterable[Record], k: int, decoding: Decoding, writer: Writer = write
    ) -> Iterator[Outcome]:
        """Yields one outcome per record, in order, using bounded memory.

        If there are several hosts, each must call this with the same records. Each decodes its share, and all
        receive all outcomes.
        """
        check_k(k)
        records, num_hosts, host = iter(records), jax.process_count(), jax.process_index()
        while chunk := _require_same_on_all_hosts(list(itertools.islice(records, chunk_size()))):
            local = self._generate(chunk[host::num_hosts], k, decoding, writer)
            if num_hosts == 1:
                yield from local
            else:
                shares = hosts.gather([outcome.to_json() for outcome in local])
                yield from (
                    Outcome.from_json(shares[n % num_hosts][n // num_hosts]) for n in range(len(chunk))
                )

    def score_headlines(self, records: Sequence[Record], decoding: Decoding) -> list[Outcome]:
        """Scores and checks each record's headline and references, as if the model had generated them."""
        # Nothing is generated, so a keyphrase need not fit within a headline's length limits.
        relaxed = dataclasses.replace(decoding, require_keyphrase=False)
        runner, jobs = self.searcher.runner, self._make_jobs(list(records), _K_FOR_SCORING, relaxed)
        texts = [[" ".join(text.split()) for text in (r.headline, *r.references)] for r in records]
        errors = [
            job if isinstance(job, str) else judging.headlines_error(runner, record_texts, job)
            for record_texts, job in zip(texts, jobs, strict=True)
        ]
        requests = [
            (dataclasses.replace(job, phrases=record.keyphrases or job.phrases), text)
            for record, job, record_texts, error in zip(records, jobs, texts, errors, strict=True)
            if isinstance(job, Job) and not error
            for text in record_texts
        ]
        headlines = iter(judging.judge(runner, self._likelihood, self.checker(decoding), requests, decoding))
        return [
            Outcome([], error) if error else Outcome([next(headlines) for _ in record_texts])
            for record_texts, error in zip(texts, errors, strict=True)
        ]

    def _generate(self, records: list[Record], k: int, decoding: Decoding, writer: Writer) -> list[Outcome]:
        """Returns the records' outcomes, preparing the next part's jobs while the devices decode this one.

        There is no such prefetching if a model finds the keyphrases, because launching programs from two
        threads could deadlock the devices.
        """
        size = _PREFETCH_SIZE * jax.local_device_count()
        parts = [records[start : start + size] for start in range(0, len(records), size)]
        map_parts: Any = prefetch if len(parts) > 1 and isinstance(self.finder, TfIdfFinder) else map
        prepared = map_parts(lambda part: self._make_jobs(part, k, decoding), parts)
        return [outcome for jobs in prepared for outcome in self._run_jobs(jobs, k, decoding, writer)]

    def _make_jobs(self, records: list[Record], k: int, decoding: Decoding) -> list[Job | str]:
        """Returns each record's job, or an error message if it cannot have one."""
        jobs: list[Job | str] = [self._article_error(record.article) or "" for record in records]
        usable = [index for index, message in enumerate(jobs) if not message]
        # A job's source does not depend on its keyphrases. If the model also reads the passage around a
        # keyphrase, the searcher builds that source later.
        without_phrases = [dataclasses.replace(records[index], keyphrases=()) for index in usable]
        sources = self.searcher.runner.featurizer.sources(without_phrases)
        need_phrases = [n for n in usable if self.uses_keyphrases(decoding) and not records[n].keyphrases]
        ranked = dict(zip(need_phrases, self.finder.rank([records[n] for n in need_phrases], k), strict=True))
        for index, source in zip(usable, sources, strict=True):
            try:
                phrases = self._choose_phrases(records[index], source, ranked.get(index, []), k, decoding)
                jobs[index] = Job(records[index].article, source, phrases, bool(records[index].keyphrases))
            except UserError as error:
                jobs[index] = str(error)
        return jobs

    def _article_error(self, article: str) -> str | None:
        return (
            language_error(article, self._language)
            if words(article[:10_000])
            else "The article has no words."
        )

    def _run_jobs(self, jobs: list[Job | str], k: int, decoding: Decoding, writer: Writer) -> list[Outcome]:
        searches = [job for job in jobs if isinstance(job, Job)]
        selections = iter(writer(self.searcher, self.checker(decoding), searches, k, decoding))

        def outcome(job: Job | str) -> Outcome:
            if isinstance(job, str):
                return Outcome([], job)
            headlines, why_fewer = next(selections)
            if len(headlines) == k or why_fewer:
                return Outcome(headlines, why_fewer=why_fewer)
            if headlines:
                return Outcome(
                    headlines, why_fewer="No other different headline was found within the limits."
                )
            return Outcome([], "No headline was found within the limits. Loosen them.")

        return [outcome(job) for job in jobs]

    def _choose_phrases(
        self, record: Record, source: Source, ranked: list[str], k: int, decoding: Decoding
    ) -> Sequence[str | None]:
        """Returns the keyphrases to search with, where None stands for a search without a keyphrase.

        A user's keyphrase that the model cannot write raises UserError. An automatic one is skipped.
        """
        backbone, language = self.saved.config.backbone, self._language
        if backbone and self.searcher.runner.featurizer.stand_ins.unencodable_share(record.article) > 0.5:
            raise UserError(unencodable_message(backbone.name, "this article"))
        if not self.uses_keyphrases(decoding):
            return [None]
        if record.keyphrases:
            phrases = list(dict.fromkeys(" ".join(phrase.split()) for phrase in record.keyphrases))[:k]
            for phrase in phrases:
                self.check_phrase(phrase, source, decoding)
            return phrases

        def usable(candidates: list[str]) -> Iterator[str]:
            # `polish` completes each candidate to a whole name or noun phrase.
            for phrase in (
                whole_phrases(candidates, record.article, language) if decoding.polish else candidates
            ):
                try:
                    self.check_phrase(phrase, source, decoding)
                    yield phrase
                except UserError:
                    continue

        # The spare keyphrases are searched if the checker rejects the headlines of the others.
        count = max(k, MIN_PHRASES) + SPARE_PHRASES if decoding.check else k
        phrases = choose_different(usable(ranked), count, language) or choose_different(
            usable(rank_phrases(record.article, self.saved.idf, language=language)), count, language
        )
        if not phrases:
            raise UserError("The article has no keyphrase that this model can write within the limits.")
        # A "free" headline has no keyphrase. It either comes first, or competes with the other candidates.
        search_without_phrase = decoding.free_first or (decoding.check and decoding.free_candidates)
        return [None, *phrases][:count] if search_without_phrase else phrases

    def check_phrase(self, phrase: str, source: Source, decoding: Decoding) -> None:
        """Raises UserError if the keyphrase has no words, or is required and cannot be written."""
        if not words(phrase):
            raise UserError(f"The keyphrase {phrase!r} has no words.")
        if decoding.require_keyphrase:
            for word in (
                word for word in decoding.banned_words if inflected_occurrences(phrase, word, self._language)
            ):
                raise UserError(f"The keyphrase {phrase!r} holds the banned word {word!r}.")
            # This raises if the tokenizer cannot write the keyphrase within the length limits.
            self.searcher.spellings(phrase, source, decoding)


def check_k(k: Any) -> None:
    if not isinstance(k, int) or not 1 <= k <= MAX_K:
        raise UserError(f"K must be between 1 and {MAX_K}, not {k!r}.")


def chunk_size() -> int:
    """Returns the number of articles that are read at a time, over all hosts."""
    on_cpu = jax.default_backend() == "cpu"
    return (
        _CHUNK_PER_CPU_HOST * jax.process_count() if on_cpu else _CHUNK_PER_ACCELERATOR * jax.device_count()
    )


def _require_same_on_all_hosts(records: list[Record]) -> list[Record]:
    if jax.process_count() > 1:
        digest = zlib.crc32(ascii([(record.article, record.keyphrases) for record in records]).encode())
        if len(set(hosts.gather(digest))) > 1:
            raise UserError(
                "The hosts have read different articles. Give a file that all of them can read, and not "
                "standard input."
            )
    return records
