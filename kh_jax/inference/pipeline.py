"""From articles to headlines."""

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
from kh_jax.devices.prefetch import prefetch
from kh_jax.errors import UserError
from kh_jax.inference import judging, shapes
from kh_jax.inference.candidates import Headline
from kh_jax.inference.checker import Checker
from kh_jax.inference.finders import Finder, TfIdfFinder, default_finder, finds_keyphrases
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.ranking import LEAST_PHRASES, SPARE_PHRASES, Choice
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.settings import changed_settings
from kh_jax.inference.writer import write, write_checked
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import rank_phrases
from kh_jax.keyphrases.whole import whole_phrases
from kh_jax.metrics.form import forms_in
from kh_jax.reading.record import Record
from kh_jax.text.detection import language_error
from kh_jax.text.stand_ins import lacking_message
from kh_jax.text.words import words

MAX_K = 50
# Articles that are read at a time: for each host, or for each accelerator.
_CHUNK, _ACCELERATOR_CHUNK = 128, 512
# Of those, the articles for each device that are made ready at a time.
_PART = 256
# A headline with no keyphrase of its own is scored under as many as K of this size would search.
_JUDGED_PHRASES = 3

CheckedWriter = Callable[[Searcher, Checker, Sequence[Job], int, Decoding], list[Choice]]


class Outcome(NamedTuple):
    """An article's headlines. `error` says why it could not be served, and `why_fewer` why one that was has
    fewer headlines than were asked for, or none."""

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
    """A model on its devices: records in, outcomes out."""

    def __init__(self, saved: SavedModel, finder: Finder | None = None, dtype: str = "auto") -> None:
        if finds_keyphrases(saved):
            raise UserError(
                "This model finds keyphrases and writes no headlines. Give it to `kh-jax keyphrases --run`."
            )
        self.saved, self.searcher = saved, Searcher(saved, dtype)
        self.finder, self._language = finder or default_finder(saved, dtype), saved.config.features.language
        self._likelihood = Likelihood(self.searcher.runner)
        self._checker_at = functools.cache(functools.partial(Checker, dtype=dtype))
        self._warm: set[Any] = set()

    def checker(self, decoding: Decoding) -> Checker | None:
        return self._checker_at(self.saved.checker_place(decoding)) if decoding.check else None

    def warm_up(self, decoding: Decoding, articles: Sequence[str] | None = None) -> None:
        """Compiles, side by side, all that calls for few articles use: of these lengths, or of any."""
        runner, checker = self.searcher.runner, self.checker(decoding)
        if articles is None:
            articles = ["news " * (1 << n) for n in range(6, runner.features.source_length.bit_length() + 1)]
            articles.append("news")
        records = [Record("", article) for article in articles]
        usual = shapes.usual(decoding)[: None if self.uses_keyphrases(decoding) else 1]
        calls: dict[Any, Callable[[], Any]] = {checker: checker.warm_up} if checker else {}
        for inputs in runner.padding(len(source.ids) for source in runner.featurizer.sources(records)):
            for shape in usual:
                if (key := (inputs.shape, shape, decoding.top_p is None)) not in self._warm:
                    calls[key] = self.searcher.warm_up(inputs, shape, decoding)
            calls[inputs.shape] = lambda: [self.finder.rank([record], 1) for record in records]
        # Programs from two threads could deadlock several devices.
        with concurrent.futures.ThreadPoolExecutor(1 if jax.local_device_count() > 1 else None) as pool:
            list(pool.map(lambda key: calls[key](), calls.keys() - self._warm))
        self._warm.update(calls)

    def settings(self, **changes: Any) -> Decoding:
        return changed_settings(self.saved.config, changes)

    def uses_keyphrases(self, decoding: Decoding) -> bool:
        return self.saved.config.model.reads_keyphrase or decoding.require_keyphrase

    def stream(
        self, records: Iterable[Record], k: int, decoding: Decoding, writer: CheckedWriter = write_checked
    ) -> Iterator[Outcome]:
        """One outcome per record, in order, in bounded memory. Every host of a job calls this with the same
        records; each decodes its share, and all get all outcomes. `writer` is used if `decoding.check`."""
        check_k(k)
        records, count, index = iter(records), jax.process_count(), jax.process_index()
        while chunk := _same_on_all_hosts(list(itertools.islice(records, chunk_size()))):
            own = self._written(chunk[index::count], k, decoding, writer)
            if count == 1:
                yield from own
                continue
            shares = hosts.gather([outcome.to_json() for outcome in own])
            for number in range(len(chunk)):
                yield Outcome.from_json(shares[number % count][number // count])

    def judged(self, records: Sequence[Record], decoding: Decoding) -> list[Outcome]:
        """Each record's own headline and references, with the scores and checks that written ones get."""
        # A keyphrase need not fit the limits here.
        loose = dataclasses.replace(decoding, require_keyphrase=False)
        runner, errors = self.searcher.runner, []
        asked: list[tuple[Job, str]] = []
        texts = [[" ".join(text.split()) for text in (r.headline, *r.references)] for r in records]
        for record, own, job in zip(
            records, texts, self._jobs(list(records), _JUDGED_PHRASES, loose), strict=True
        ):
            try:
                if isinstance(job, str):
                    raise UserError(job)
                for text in own:
                    judging.token_count(runner, text, job)
                job.phrases = record.keyphrases or job.phrases
                asked += [(job, text) for text in own]
                errors.append("")
            except UserError as error:
                errors.append(str(error))
        found = iter(judging.judge(runner, self._likelihood, self.checker(decoding), asked, decoding))
        return [
            Outcome([], error) if error else Outcome([next(found) for _ in own])
            for own, error in zip(texts, errors, strict=True)
        ]

    def _written(
        self, records: list[Record], k: int, decoding: Decoding, writer: CheckedWriter
    ) -> list[Outcome]:
        """The next part is tokenised, and gets its keyphrases, while the devices decode this one. A model
        that finds keyphrases takes its turn instead: programs from two threads could deadlock the devices."""
        size = _PART * jax.local_device_count()
        parts = [records[first : first + size] for first in range(0, len(records), size)]
        each: Any = prefetch if len(parts) > 1 and isinstance(self.finder, TfIdfFinder) else map
        prepared = each(lambda part: self._jobs(part, k, decoding), parts)
        return [outcome for jobs in prepared for outcome in self._outcomes(jobs, k, decoding, writer)]

    def _jobs(self, records: list[Record], k: int, decoding: Decoding) -> list[Job | str]:
        """Each record's search, or why it has none."""
        jobs: list[Job | str] = [self._refusal(record.article) or "" for record in records]
        usable = [number for number, refusal in enumerate(jobs) if not refusal]
        # A job's source is the article's start. The searcher finds each keyphrase's passage.
        starts = [dataclasses.replace(records[number], keyphrases=()) for number in usable]
        sources = self.searcher.runner.featurizer.sources(starts)
        lacking = [n for n in usable if self.uses_keyphrases(decoding) and not records[n].keyphrases]
        ranked = dict(zip(lacking, self.finder.rank([records[n] for n in lacking], k), strict=True))
        for number, source in zip(usable, sources, strict=True):
            try:
                phrases = self._phrases(records[number], source, ranked.get(number, []), k, decoding)
                jobs[number] = Job(records[number].article, source, phrases, bool(records[number].keyphrases))
            except UserError as error:
                jobs[number] = str(error)
        return jobs

    def _refusal(self, article: str) -> str | None:
        if not words(article[:10_000]):
            return "The article has no words."
        return language_error(article, self._language)

    def _outcomes(
        self, jobs: list[Job | str], k: int, decoding: Decoding, writer: CheckedWriter
    ) -> list[Outcome]:
        searches = [job for job in jobs if isinstance(job, Job)]
        if checker := self.checker(decoding):
            written = iter(writer(self.searcher, checker, searches, k, decoding))
        else:
            written = map(Choice, write(self.searcher, searches, k, decoding))

        def outcome(job: Job | str) -> Outcome:
            if isinstance(job, str):
                return Outcome([], job)
            headlines, why_fewer = next(written)
            if len(headlines) == k or why_fewer:
                return Outcome(headlines, why_fewer=why_fewer)
            if headlines:
                return Outcome(
                    headlines, why_fewer="No other different headline was found within the limits."
                )
            return Outcome([], "No headline was found within the limits. Loosen them.")

        return [outcome(job) for job in jobs]

    def _phrases(
        self, record: Record, source: Source, ranked: list[str], k: int, decoding: Decoding
    ) -> Sequence[str | None]:
        """A keyphrase that was asked for must be writable. One that was found and is not is passed over."""
        backbone, language = self.saved.config.backbone, self._language
        if backbone and self.searcher.runner.featurizer.stand_ins.lacking_share(record.article) > 0.5:
            raise UserError(lacking_message(backbone.name, "this article"))
        if not self.uses_keyphrases(decoding):
            return [None]
        if record.keyphrases:
            phrases = list(dict.fromkeys(" ".join(phrase.split()) for phrase in record.keyphrases))[:k]
            for phrase in phrases:
                self.check_phrase(phrase, source, decoding)
            return phrases

        def usable(candidates: list[str]) -> Iterator[str]:
            for phrase in (
                whole_phrases(candidates, record.article, language) if decoding.polish else candidates
            ):
                try:
                    self.check_phrase(phrase, source, decoding)
                    yield phrase
                except UserError:
                    continue

        # With spare phrases, one that yields nothing good can give way.
        count = max(k, LEAST_PHRASES) + SPARE_PHRASES if decoding.check else k
        phrases = choose_different(usable(ranked), count, language) or choose_different(
            usable(rank_phrases(record.article, self.saved.idf, language=language)), count, language
        )
        if not phrases:
            raise UserError("The article has no keyphrase that this model can write within the limits.")
        has_free = decoding.free_first or (decoding.check and decoding.free_candidates)
        return [None, *phrases][:count] if has_free else phrases

    def check_phrase(self, phrase: str, source: Source, decoding: Decoding) -> None:
        if not words(phrase):
            raise UserError(f"The keyphrase {phrase!r} has no words.")
        if decoding.require_keyphrase:
            for word in (word for word in decoding.banned_words if forms_in(phrase, word, self._language)):
                raise UserError(f"The keyphrase {phrase!r} holds the banned word {word!r}.")
            self.searcher.spellings(phrase, source, decoding)


def check_k(k: Any) -> None:
    if not isinstance(k, int) or not 1 <= k <= MAX_K:
        raise UserError(f"K must be between 1 and {MAX_K}, not {k!r}.")


def chunk_size() -> int:
    on_cpu = jax.default_backend() == "cpu"
    return _CHUNK * jax.process_count() if on_cpu else _ACCELERATOR_CHUNK * jax.device_count()


def _same_on_all_hosts(records: list[Record]) -> list[Record]:
    if jax.process_count() > 1:
        digest = zlib.crc32(ascii([(record.article, record.keyphrases) for record in records]).encode())
        if len(set(hosts.gather(digest))) > 1:
            raise UserError(
                "The hosts have read different articles. Give a file that all of them can read, and not "
                "standard input."
            )
    return records
