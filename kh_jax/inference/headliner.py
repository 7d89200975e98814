"""What `kh_jax.load` returns: a headliner that is a good guest in another program."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from kh_jax.decoding.settings import Decoding
from kh_jax.devices import compiling
from kh_jax.errors import UserError
from kh_jax.inference.arguments import listed, per_article, plain, type_fault
from kh_jax.inference.candidates import Headline
from kh_jax.inference.finders import Finder
from kh_jax.inference.pipeline import Outcome, Pipeline, check_k
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.shapes import FEW
from kh_jax.reading.record import Record

Errors = Literal["raise", "return"]
# One for all models, since they share the devices and JAX's settings.
_TURN = threading.RLock()


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    with _TURN, compiling.borrowing_cache():
        yield


class Headlines(list[Headline]):
    """An article's headlines. If there are fewer than were asked for, `why_fewer` says why."""

    def __init__(self, headlines: Iterable[Headline] = (), why_fewer: str | None = None) -> None:
        super().__init__(headlines)
        self.why_fewer = why_fewer


class Headliner(Pipeline):
    """A trained headline model. `headlines` and `check` are its public methods. Threads take turns in
    them."""

    def __init__(
        self, saved: SavedModel, finder: Finder | None = None, dtype: str = "auto", warm: bool = False
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise UserError(f"`dtype` must be 'auto', 'bfloat16' or 'float32', not {dtype!r}.")
        with _in_turn():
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
        """Writes up to `k` different headlines for each article, and returns one list of `Headline` for each.

        Args:
            articles: texts. A single string counts as one article.
            k: headlines per article. Fewer come back, or none, if no more pass the check or fit the
                limits. The list's attribute `why_fewer` then says why. `min_support=0` lets all pass.
            keyphrases: one entry per article: a phrase, a list of phrases, or None to find them. With a
                single article, the list of its phrases will do.
            errors: with "return", an article that fails has its `UserError` in the place of its list.
            **decoding: any setting of the gin section `Decoding`, such as `max_characters=60`.

        Raises:
            UserError: if an article is empty or plainly in another language than the model's, or if its
                keyphrase cannot be written within the limits.
        """
        check_k(k := plain(k))
        texts = listed(articles, "articles")

        def write(records: list[Record], settings: Decoding) -> Iterable[Outcome]:
            if 0 < len(records) < FEW:
                self.warm_up(settings, [record.article for record in records])
            return self.stream(records, k, settings)

        return self._each(write, texts, [("",)] * len(texts), keyphrases, errors, decoding)

    def check(
        self,
        articles: str | Iterable[str],
        headlines: Iterable[Any],
        keyphrases: Iterable[Any] | None = None,
        *,
        errors: Errors = "raise",
        **decoding: Any,
    ) -> list[Any]:
        """Scores and checks headlines of your own as it does its own, and returns one list per article.

        `headlines` has one entry per article: a headline or a list of them. The rest is as in `headlines`.
        """
        texts = listed(articles, "articles")
        return self._each(
            self.judged, texts, per_article(headlines, len(texts), "headlines"), keyphrases, errors, decoding
        )

    def _each(
        self,
        work: Callable[[list[Record], Decoding], Iterable[Outcome]],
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
        changes = {name: plain(value) for name, value in decoding.items()}
        if any(phrases for *_, phrases in rows) and not self.saved.config.model.reads_keyphrase:
            changes.setdefault("require_keyphrase", True)
        settings = self.settings(**changes)

        def failure(number: int, reason: str) -> UserError:
            error = UserError(f"Article {number}: {reason}")
            if errors == "raise":
                raise error
            return error

        results: dict[int, list[Headline] | UserError] = {}
        records = []
        for number, (article, own, phrases) in enumerate(rows):
            if fault := type_fault(article, *own, *phrases):
                results[number] = failure(number, fault)
            else:
                records.append(Record(str(number), article, "".join(own[:1]), own[1:], phrases))
        with _in_turn():
            for record, outcome in zip(records, work(records, settings), strict=True):
                number = int(record.id)
                found = Headlines(outcome.headlines, outcome.why_fewer)
                results[number] = failure(number, outcome.error) if outcome.error else found
        return [results[number] for number in range(len(rows))]
