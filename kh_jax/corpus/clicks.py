"""Mines each article's keyphrase from a click log: the search queries that led readers to the article.

The log may be larger than memory, and is read once. Articles go to a temporary spool file, and only the short
query rows go through DuckDB, so its memory limit holds however long the articles are.
"""

import dataclasses
import hashlib
import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kh_jax import storage
from kh_jax.corpus.filters import misalignment
from kh_jax.errors import UserError
from kh_jax.reading.cells import as_list, as_text, to_record
from kh_jax.reading.cleaning import clean_line
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow, Row, Tally
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import lower, stop_words, words

NO_SHARED_PHRASE = "no phrase is shared by two queries"
# The reasons for which mining and its filter drop articles, in the order in which they are checked.
DROP_REASONS = (
    NO_SHARED_PHRASE,
    "keyphrase is not in the article",
    "keyphrase is not in the headline",
    "article is not 100 to 600 words long",
    "headline is not 3 to 20 words long",
)
MIN_MEMORY_MB = 256
_BATCH_ROWS = 20_000
_MAX_QUERY_CHARACTERS = 1000
_MAX_REMEMBERED_ARTICLES = 500_000


@dataclass(frozen=True)
class Mining:
    """How to mine keyphrases from a click log.

    An article's keyphrase is the best phrase of 2 to 4 words that at least two of its queries contain. A
    phrase's score is (its number of words) ** `length_exponent` x (the clicks of the queries that contain
    it).

    Args:
        length_exponent: how strongly longer phrases are preferred.
        log_clicks: count log(1 + clicks) for each query instead of its clicks.
        memory_mb: DuckDB's memory limit, in MiB.
        language: the language whose stop words are removed from queries. `prepare` sets it to the corpus's.
    """

    length_exponent: float = 1.0
    log_clicks: bool = False
    memory_mb: int = 1024
    language: str = ENGLISH

    def __post_init__(self) -> None:
        if self.memory_mb < MIN_MEMORY_MB:
            raise UserError(f"Mining needs at least {MIN_MEMORY_MB} MB. Raise --memory-mb.")


# `serial` numbers the queries in the order of the log, so an article's lowest serial identifies its first
# row.
_QUERIES = """
    CREATE TABLE queries AS
    SELECT article, query, terms, sum(clicks) AS clicks, min(serial) AS serial
    FROM read_parquet($log) GROUP BY article, query, terms
"""
# Scores are rounded so that the order of a floating-point sum cannot decide a tie.
_BEST_PHRASES = """
    CREATE TABLE best AS
    WITH split AS (
        SELECT article, string_split(terms, ' ') AS word,
               CASE WHEN $log_clicks THEN ln(1 + clicks) ELSE clicks END AS weight
        FROM queries
    ), phrases AS (
        SELECT article, weight, unnest(list_distinct(flatten(
            [[array_to_string(word[i : i + n - 1], ' ') FOR i IN range(1, len(word) - n + 2)]
             FOR n IN [2, 3, 4]]
        ))) AS phrase
        FROM split
    ), scored AS (
        SELECT article, phrase, len(string_split(phrase, ' ')) AS n,
               round(pow(n, $length_exponent) * sum(weight), 6) AS score
        FROM phrases GROUP BY article, phrase HAVING count(*) >= 2
    )
    SELECT article, phrase FROM scored
    QUALIFY row_number() OVER (PARTITION BY article ORDER BY score DESC, n DESC, phrase) = 1
"""
_IN_LOG_ORDER = """
    SELECT first, phrase, query
    FROM queries
    JOIN (SELECT article, min(serial) AS first FROM queries GROUP BY article) USING (article)
    LEFT JOIN best USING (article)
    ORDER BY first, clicks DESC, query
"""


def query_terms(query: str, language: str) -> list[str]:
    """A query's words in lower case, without stop words and symbols."""
    return [
        word for word in words(lower(query, language).replace("’", "'")) if word not in stop_words(language)
    ]


def mine(
    rows: Iterable[Row], mining: Mining, tally: Tally, scratch: storage.PathLike
) -> Iterator[Record | BadRow]:
    """Yields a record for each article whose best phrase occurs in both the article and its headline.

    Records come in the log's order. Each has the article's first id and headline, and its queries, most
    clicked first. `tally.merged` counts each article's rows after its first, and `tally.changed` counts
    repairs to the text. Temporary files go under `scratch`, since the system's temporary folder is often in
    memory, or too small for a click log.
    """
    with storage.scratch_folder(scratch) as folder, (folder / "articles").open("w+b") as spool:
        log = str(folder / "log.parquet")
        yield from _spool_log(rows, log, spool, tally, mining.language)
        spool.seek(0)
        for first_serial, phrase, queries in _best_phrases(log, folder, mining):
            serial = -1
            while serial != first_serial:
                serial, row = pickle.load(spool)
            tally.merged -= 1  # `_spool_log` counted every row as merged, including the article's first.
            record = to_record(row, tally.changed, need_headline=True)
            if isinstance(record, BadRow):
                yield record
                continue
            record = dataclasses.replace(record, keyphrases=(phrase or "",), queries=queries)
            reason = misalignment(record, mining.language) if phrase else NO_SHARED_PHRASE
            if reason:
                tally.dropped[reason] += 1
            else:
                yield record


def _spool_log(
    rows: Iterable[Row], log: str, spool: IO[bytes], tally: Tally, language: str
) -> Iterator[BadRow]:
    """Writes the queries to the Parquet file `log` and each article's first row to `spool`.

    It yields the rows that are bad.
    """
    import pyarrow as pa
    import pyarrow.parquet

    schema = pa.schema(
        {
            "article": pa.binary(),
            "serial": pa.int64(),
            "query": pa.string(),
            "terms": pa.string(),
            "clicks": pa.float64(),
        }
    )
    batch: list[tuple[Any, ...]] = []
    spooled: set[bytes] = set()
    serial = 0
    with pyarrow.parquet.ParquetWriter(log, schema) as writer:

        def flush() -> None:
            if batch:
                writer.write_table(pa.table(list(zip(*batch, strict=True)), schema=schema))
            batch.clear()

        for row in rows:
            clicked = _clicked_queries(row, tally.changed, language)
            if isinstance(clicked, BadRow):
                yield clicked
                continue
            tally.merged += 1
            text = as_text(row.cells["article"]).strip()
            article_hash = hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]
            if article_hash not in spooled:
                if len(spooled) == _MAX_REMEMBERED_ARTICLES:
                    spooled.clear()  # At worst, an article is spooled twice.
                spooled.add(article_hash)
                pickle.dump((serial, row), spool)
            for query, clicks in clicked:
                batch.append((article_hash, serial, query, " ".join(query_terms(query, language)), clicks))
                serial += 1
            if len(batch) >= _BATCH_ROWS:
                flush()
        flush()


def _clicked_queries(row: Row, changed: Counter[str], language: str) -> list[tuple[str, float]] | BadRow:
    """Returns the row's (query, clicks) pairs.

    A row may list several queries, with a count for each or one count for all. The default count is 1.
    """
    try:
        has_article = bool(as_text(row.cells.get("article")).strip())
        queries = [lower(clean_line(query, changed), language) for query in as_list(row.cells.get("queries"))]
        counts = [_parse_clicks(text) for text in as_list(row.cells.get("clicks", 1))]
    except TypeError:
        return BadRow("", row.where, "a field holds an object where text should be")
    except ValueError:
        return BadRow("", row.where, "clicks are not a count")
    if not has_article:
        return BadRow("", row.where, row.fault or "no article")
    if not any(queries):
        return BadRow("", row.where, "no query")
    if max(map(len, queries)) > _MAX_QUERY_CHARACTERS:
        return BadRow("", row.where, f"query is longer than {_MAX_QUERY_CHARACTERS:,} characters")
    if len(counts) not in (1, len(queries)):
        return BadRow("", row.where, "not one click count for each query")
    return [(query, count) for query, count in zip(queries, itertools.cycle(counts)) if query]


def _parse_clicks(text: str) -> float:
    """Parses a whole number such as "1234", "1,234" or "1 234", or raises `ValueError`."""
    groups = text.replace(",", " ").split()
    if any(len(group) != 3 for group in groups[1:]):
        raise ValueError(text)
    count = float("".join(groups))
    # The point in "1.234" or "1.000" separates thousands in some countries, so both are refused.
    if not (count >= 0 and count.is_integer()) or text.endswith(".000"):
        raise ValueError(text)
    return count


def _best_phrases(
    log: str, folder: Path, mining: Mining
) -> Iterator[tuple[int, str | None, tuple[str, ...]]]:
    """Yields each article's first serial number, best phrase (or None) and queries, in the log's order."""
    import duckdb

    settings: dict[str, Any] = {
        "memory_limit": f"{mining.memory_mb}MiB",
        "threads": max(1, min(8, mining.memory_mb // 512)),  # A thread's memory cannot all spill to disk.
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(str(folder / "mining.duckdb"), config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            database.execute(_QUERIES, {"log": log})
            database.execute(
                _BEST_PHRASES, {"log_clicks": mining.log_clicks, "length_exponent": mining.length_exponent}
            )
            result = database.execute(_IN_LOG_ORDER)
            rows = itertools.chain.from_iterable(iter(lambda: result.fetchmany(4096), []))
            for (first_serial, phrase), group in itertools.groupby(rows, key=lambda row: row[:2]):
                yield first_serial, phrase, tuple(row[2] for row in group)
    except duckdb.OutOfMemoryException:
        raise UserError(f"Mining does not fit in {mining.memory_mb} MB. Raise --memory-mb.") from None
    except duckdb.IOException as error:
        raise UserError(f"Mining could not write its scratch files ({error}). Free some disk.") from None
