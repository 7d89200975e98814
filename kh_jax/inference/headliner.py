"""`Headliner`, the Python interface that `kh_jax.load` returns.

It is meant to run inside another program, such as a server. So its methods are thread-safe, and they leave
the program's JAX settings as they were.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from kh_jax.decoding.settings import Decoding
from kh_jax.devices import compiling
from kh_jax.errors import UserError
from kh_jax.inference.arguments import per_article, to_list, to_python, type_error_message
from kh_jax.inference.candidates import Headline
from kh_jax.inference.finders import Finder
from kh_jax.inference.pipeline import Outcome, Pipeline, check_k
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.shapes import MIN_BATCHED_ARTICLES
from kh_jax.reading.record import Record

Errors = Literal["raise", "return"]
# All models share one lock, because they share the devices and JAX's settings.
_LOCK = threading.RLock()


@contextlib.contextmanager
def _exclusive_jax_access() -> Iterator[None]:
    with _LOCK, compiling.temporary_cache():
        yield


class Headlines(list[Headline]):
    """An article's headlines. If there are fewer than were asked for, `why_fewer` says why."""

    def __init__(self, headlines: Iterable[Headline] = (), why_fewer: str | None = None) -> None:
        super().__init__(headlines)
        self.why_fewer = why_fewer


class Headliner(Pipeline):
    """A trained headline model. Its public methods, `headlines` and `check`, run one call at a time."""

    def __init__(
        self, saved: SavedModel, finder: Finder | None = None, dtype: str = "auto", warm: bool = False
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise UserError(f"`dtype` must be 'auto', 'bfloat16' or 'float32', not {dtype!r}.")
        with _exclusive_jax_access():
            super().__init__(saved, finder, dtype)
            if warm:
                self.warm_up(self.settings())

    def headlines(
        self,
        articles: str | Iterable[str],
        k: int = 3,
        keyphrases: Iterable[Any] | None = None,
        *,
        errors: Errors = "raise",
        **decoding: Any,
    ) -> list[Any]:
        """Writes up to `k` different headlines for each article.

        Args:
            articles: the articles' texts. A single string counts as one article.
            k: the number of headlines per article. An article gets fewer, or none, if too few candidates
                pass the entailment check and fit the length limits. The attribute `why_fewer` of its list of
                headlines then says why. With `min_support=0`, every headline passes the entailment check.
            keyphrases: one entry per article: a phrase, a list of phrases, or None to find them
                automatically. For a single article, a flat list of its phrases also works.
            errors: "raise", or "return" to get a failed article's `UserError` instead of its list.
            **decoding: any setting of the gin section `Decoding`, such as `max_characters=60`.

        Returns:
            One list of `Headline` for each article.

        Raises:
            UserError: if an article is empty or clearly not in the model's language, or if its keyphrase
                cannot be written within the limits.
        """
        check_k(k := to_python(k))
        texts = to_list(articles, "articles")

        def write(records: list[Record], settings: Decoding) -> Iterable[Outcome]:
            if 0 < len(records) < MIN_BATCHED_ARTICLES:
                self.warm_up(settings, [record.article for record in records])
            return self.stream(records, k, settings)

        return self._process_articles(write, texts, [("",)] * len(texts), keyphrases, errors, decoding)

    def check(
        self,
        articles: str | Iterable[str],
        headlines: Iterable[Any],
        keyphrases: Iterable[Any] | None = None,
        *,
        errors: Errors = "raise",
        **decoding: Any,
    ) -> list[Any]:
        """Gives your own headlines the scores and checks that generated ones get.

        Args:
            articles: the articles' texts. A single string counts as one article.
            headlines: one entry per article: a headline or a list of them. For a single article, a flat list
                of its headlines also works.
            keyphrases: as in the method `headlines`. A headline is scored under the keyphrase that makes it
                likeliest.
            errors: "raise", or "return" to get a failed article's `UserError` instead of its list.
            **decoding: any setting of the gin section `Decoding`, such as `max_characters=60`.

        Returns:
            One list of `Headline` for each article, in the given order. `Headline.faults` lists the limits
            and rules that a headline breaks, such as a word limit or a banned word.
        """
        texts = to_list(articles, "articles")
        return self._process_articles(
            self.score_headlines,
            texts,
            per_article(headlines, len(texts), "headlines"),
            keyphrases,
            errors,
            decoding,
        )

    def _process_articles(
        self,
        process: Callable[[list[Record], Decoding], Iterable[Outcome]],
        articles: list[Any],
        headlines: list[tuple[Any, ...]],
        keyphrases: Iterable[Any] | None,
        errors: Errors,
        decoding: dict[str, Any],
    ) -> list[list[Headline] | UserError]:
        if errors not in ("raise", "return"):
            raise UserError(f"`errors` must be 'raise' or 'return', not {errors!r}.")
        rows = list(
            zip(articles, headlines, per_article(keyphrases, len(articles), "keyphrases"), strict=True)
        )
        changes = {name: to_python(value) for name, value in decoding.items()}
        if any(phrases for *_, phrases in rows) and not self.saved.config.model.reads_keyphrase:
            changes.setdefault("require_keyphrase", True)
        settings = self.settings(**changes)

        def failure(index: int, reason: str) -> UserError:
            error = UserError(f"Article {index}: {reason}")
            if errors == "raise":
                raise error
            return error

        results: dict[int, list[Headline] | UserError] = {}
        records = []
        for index, (article, texts, phrases) in enumerate(rows):
            if message := type_error_message(article, *texts, *phrases):
                results[index] = failure(index, message)
            else:
                records.append(Record(str(index), article, "".join(texts[:1]), texts[1:], phrases))
        with _exclusive_jax_access():
            for record, outcome in zip(records, process(records, settings), strict=True):
                index = int(record.id)
                result = Headlines(outcome.headlines, outcome.why_fewer)
                results[index] = failure(index, outcome.error) if outcome.error else result
        return [results[index] for index in range(len(rows))]
