"""From articles to headlines: what `kh_jax.load` returns."""

import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from kh_jax.data.features import Source
from kh_jax.decoding.settings import Decoding
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.inference.candidates import Headline
from kh_jax.inference.checker import Checker
from kh_jax.inference.finders import Finder, TfIdfFinder, default_finder, finds_keyphrases
from kh_jax.inference.ranking import SPARE_PHRASES
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.settings import changed_settings
from kh_jax.inference.writer import write, write_checked
from kh_jax.keyphrases.choose import choose_different, standing_first
from kh_jax.keyphrases.tfidf import rank_phrases
from kh_jax.overlap import ahead
from kh_jax.reading.record import Record
from kh_jax.text.stand_ins import lacking_message
from kh_jax.text.words import contains_phrase, words

MAX_K = 50
# Articles that are read at a time: for each host, or for each accelerator.
_CHUNK, _ACCELERATOR_CHUNK = 128, 512
# Of those, the articles for each device that are made ready at a time.
_PART = 256


class Outcome(NamedTuple):
    """An article's headlines, or why it has none."""

    headlines: list[Headline]
    error: str | None = None


class Headliner:
    """A trained headline model. `headlines` is its public method."""

    def __init__(self, saved: SavedModel, finder: Finder | None = None) -> None:
        if finds_keyphrases(saved):
            raise UserError(
                "This model finds keyphrases and writes no headlines. Give it to `kh-jax keyphrases --run`."
            )
        self.saved, self.searcher = saved, Searcher(saved)
        self.finder, self._language = finder or default_finder(saved), saved.config.features.language
        self._checker = functools.cache(Checker)

    def headlines(
        self,
        articles: str | Iterable[str],
        k: int = 3,
        keyphrases: Sequence[Any] | None = None,
        **decoding: Any,
    ) -> list[list[Headline]]:
        """Writes `k` different headlines for each article, and returns one list per article.

        Args:
            articles: texts. A single string counts as one article.
            k: headlines per article. Fewer come back only if the limits leave no more.
            keyphrases: one entry per article: a phrase, a list of phrases, or None to find them. With a
                single article, the list of its phrases will do.
            **decoding: any setting of the gin section `Decoding`, such as `max_characters=60`.

        Raises:
            UserError: if an article is empty, or its keyphrase cannot be written within the limits.
        """
        texts = [articles] if isinstance(articles, str) else list(articles)
        given = _per_article(keyphrases, len(texts))
        if not all(isinstance(text, str) for text in itertools.chain(texts, *given)):
            raise UserError("Articles and keyphrases must be strings.")
        if any(given) and not self.saved.config.model.reads_keyphrase:
            decoding.setdefault("require_keyphrase", True)
        records = [
            Record(str(n), text, keyphrases=own)
            for n, (text, own) in enumerate(zip(texts, given, strict=True))
        ]
        results = []
        for number, outcome in enumerate(self.stream(records, k, self.settings(**decoding))):
            if outcome.error:
                raise UserError(f"Article {number}: {outcome.error}")
            results.append(outcome.headlines)
        return results

    def settings(self, **changes: Any) -> Decoding:
        return changed_settings(self.saved.config, changes)

    def uses_keyphrases(self, decoding: Decoding) -> bool:
        return self.saved.config.model.reads_keyphrase or decoding.require_keyphrase

    def stream(self, records: Iterable[Record], k: int, decoding: Decoding) -> Iterator[Outcome]:
        """One outcome per record, in order, in bounded memory. Every host of a job calls this with the same
        records; each decodes its share, and all get all outcomes."""
        if not isinstance(k, int) or not 1 <= k <= MAX_K:
            raise UserError(f"K must be between 1 and {MAX_K}, not {k!r}.")
        records, count, index = iter(records), jax.process_count(), jax.process_index()
        size = _CHUNK * count if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK * jax.device_count()
        while chunk := _same_on_all_hosts(list(itertools.islice(records, size))):
            own = self._written(chunk[index::count], k, decoding)
            if count == 1:
                yield from own
                continue
            shares = hosts.gather([([vars(h) for h in o.headlines], o.error) for o in own])
            for number in range(len(chunk)):
                rows, error = shares[number % count][number // count]
                yield Outcome([_from_json(row) for row in rows], error)

    def _written(self, records: list[Record], k: int, decoding: Decoding) -> list[Outcome]:
        """The next part is tokenised, and gets its keyphrases, while the devices decode this one. A model
        that finds keyphrases takes its turn instead: programs from two threads could deadlock the devices."""
        size = _PART * jax.local_device_count()
        parts = [records[first : first + size] for first in range(0, len(records), size)]
        each: Any = ahead if len(parts) > 1 and isinstance(self.finder, TfIdfFinder) else map
        prepared = each(lambda part: self._jobs(part, k, decoding), parts)
        return [outcome for jobs in prepared for outcome in self._outcomes(jobs, k, decoding)]

    def _jobs(self, records: list[Record], k: int, decoding: Decoding) -> list[Job | str]:
        """Each record's search, or why it has none."""
        jobs: list[Job | str] = ["The article has no words."] * len(records)
        usable = [number for number, record in enumerate(records) if words(record.article[:10_000])]
        sources = self.searcher.runner.featurizer.sources([records[number] for number in usable])
        lacking = [n for n in usable if self.uses_keyphrases(decoding) and not records[n].keyphrases]
        ranked = dict(zip(lacking, self.finder.rank([records[n] for n in lacking], k), strict=True))
        for number, source in zip(usable, sources, strict=True):
            try:
                phrases = self._phrases(records[number], source, ranked.get(number, []), k, decoding)
                jobs[number] = Job(records[number].article, source, phrases, bool(records[number].keyphrases))
            except UserError as error:
                jobs[number] = str(error)
        return jobs

    def _outcomes(self, jobs: list[Job | str], k: int, decoding: Decoding) -> list[Outcome]:
        searches = [job for job in jobs if isinstance(job, Job)]
        if decoding.check:
            checker = self._checker(self.saved.checker_place(decoding))
            written = iter(write_checked(self.searcher, checker, searches, k, decoding))
        else:
            written = iter(write(self.searcher, searches, k, decoding))

        def outcome(job: Job | str) -> Outcome:
            if isinstance(job, str):
                return Outcome([], job)
            headlines = next(written)
            return Outcome(
                headlines, None if headlines else "No headline was found within the limits. Loosen them."
            )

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
            for phrase in standing_first(candidates, language) if decoding.polish else candidates:
                try:
                    self.check_phrase(phrase, source, decoding)
                    yield phrase
                except UserError:
                    continue

        # With spare phrases, one that yields nothing good can give way.
        count = max(k, 3) + SPARE_PHRASES if decoding.check else k
        phrases = choose_different(usable(ranked), count, language) or choose_different(
            usable(rank_phrases(record.article, self.saved.idf, language=language)), count, language
        )
        if not phrases:
            raise UserError("The article has no keyphrase that this model can write within the limits.")
        return [None, *phrases][:count] if decoding.free_first else phrases

    def check_phrase(self, phrase: str, source: Source, decoding: Decoding) -> None:
        if not words(phrase):
            raise UserError(f"The keyphrase {phrase!r} has no words.")
        if decoding.require_keyphrase:
            for word in filter(functools.partial(contains_phrase, phrase), decoding.banned_words):
                raise UserError(f"The keyphrase {phrase!r} holds the banned word {word!r}.")
            self.searcher.spellings(phrase, source, decoding)


def _from_json(row: dict[str, Any]) -> Headline:
    row |= {name: tuple(row[name]) for name in ("unsupported", "_tokens")}
    return Headline(**row)


def _same_on_all_hosts(records: list[Record]) -> list[Record]:
    if jax.process_count() > 1:
        digest = zlib.crc32(ascii([(record.article, record.keyphrases) for record in records]).encode())
        if len(set(hosts.gather(digest))) > 1:
            raise UserError(
                "The hosts have read different articles. Give a file that all of them can read, and not "
                "standard input."
            )
    return records


def _per_article(keyphrases: Sequence[Any] | None, articles: int) -> list[tuple[str, ...]]:
    if keyphrases is None:
        return [()] * articles
    entries = [keyphrases] if isinstance(keyphrases, str) else list(keyphrases)
    if articles == 1 and all(isinstance(entry, str) for entry in entries):
        return [tuple(entries)]
    if len(entries) != articles:
        raise UserError(f"Give one entry of keyphrases per article: there are {len(entries)} for {articles}.")
    return [
        tuple(entry) if isinstance(entry, list | tuple) else () if entry is None else (entry,)
        for entry in entries
    ]
