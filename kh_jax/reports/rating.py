"""Human evaluation: writes a blind spreadsheet of headlines for raters, and scores their filled copies."""

import contextlib
import csv
import io
import json
import logging
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading.cells import as_text
from kh_jax.reading.formats import read_text_lines
from kh_jax.reading.locations import Source
from kh_jax.reading.record import Record
from kh_jax.reading.rows import ReadOptions, Tally
from kh_jax.reading.sources import read_rows
from kh_jax.text.escaping import for_spreadsheet

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_COLUMNS = ("item", "story", "article", "headline", "usable")
_CONTROLS = ("gold", "random")
_VOTES = dict.fromkeys(["yes", "y", "1", "true"], 1) | dict.fromkeys(["no", "n", "0", "false"], 0)
_MAX_CELL_CHARACTERS = 32_000  # Excel holds 32,767 characters.


@dataclass(frozen=True)
class Item:
    """One headline to rate. Systems that wrote the same headline share the item, and so its votes."""

    record: Record
    headline: str
    systems: tuple[str, ...]


def read_systems(files: Sequence[str]) -> dict[str, dict[str, list[str] | None]]:
    """Reads outputs of `generate --json` as {file name: {article id: headlines}}.

    The headlines are None where generation failed, and empty where the system declined to write any.
    """
    systems: dict[str, dict[str, list[str] | None]] = {}
    for file in files:
        name = storage.path(file).stem
        if name in systems or name in _CONTROLS:
            raise UserError(f"A system is named after its file, and {name!r} is taken. Rename {file}.")
        systems[name] = {}
        for number, line in enumerate(read_text_lines(file), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                article = str(row["id"])
                texts = (
                    [headline["text"].strip() for headline in row["headlines"]] if "error" not in row else []
                )
            except (ValueError, KeyError, TypeError, AttributeError):
                raise UserError(
                    f"{file}, line {number}, is not output of `kh-jax generate --json`."
                ) from None
            if article in systems[name]:
                raise UserError(f"{file} has id {article!r} twice. Give each article its own id.")
            # A system that declined an article gives its reason in "why_fewer". Such an article stays in the
            # study, because otherwise all the hard articles would drop out.
            texts = [text for text in texts if text]
            systems[name][article] = texts if texts or "why_fewer" in row else None
    return systems


def draw_items(
    records: Iterable[Record],
    systems: Mapping[str, Mapping[str, Sequence[str] | None]],
    *,
    articles: int = 100,
    k: int = 3,
    seed: int = 0,
    lower_case: bool = False,
) -> list[Item]:
    """Samples articles, and returns the headlines to rate, shuffled within each article.

    An article gets every system's first `k` headlines and two controls: its gold headline, and as "random"
    the gold headline of another article.
    """
    if articles < 1 or k < 1:
        raise UserError("A sheet needs at least one article, and at least one headline from each system.")
    usable, left_out = {}, 0
    for record in records:
        if record.id in usable:
            raise UserError(f"Two articles have the id {record.id!r}. Give each article its own id.")
        if record.headline.strip() and all(
            headlines.get(record.id) is not None for headlines in systems.values()
        ):
            usable[record.id] = record
        else:
            left_out += 1
    gold_headlines = sorted({record.headline for record in usable.values()})
    if len(gold_headlines) < 2:
        raise UserError(
            "A sheet needs two or more articles with different gold headlines, and headlines from every "
            f"system; {len(usable)} of {len(usable) + left_out} have both. Give the same file of articles "
            "that you gave to `generate`."
        )
    if left_out:
        log.warning(
            "Left out %d articles that lack a gold headline, or headlines from some system.", left_out
        )

    rng = random.Random(seed)
    items = []
    for record in rng.sample(list(usable.values()), min(articles, len(usable))):
        other = next(gold for gold in rng.sample(gold_headlines, 2) if gold != record.headline)
        system_headlines = [
            (name, text) for name, headlines in systems.items() for text in (headlines[record.id] or ())[:k]
        ]
        systems_by_text = defaultdict(list)
        for name, text in [*system_headlines, ("gold", record.headline), ("random", other)]:
            systems_by_text[" ".join((text.lower() if lower_case else text).split())].append(name)
        shuffled = rng.sample(list(systems_by_text), len(systems_by_text))
        items += [Item(record, text, tuple(systems_by_text[text])) for text in shuffled]
    return items


def write_sheet(items: Sequence[Item], sheet: storage.PathLike, key: storage.PathLike) -> None:
    """Writes the CSV file for raters, which names no system, and a JSON key with each item's systems."""
    if storage.path(sheet) == storage.path(key):
        raise UserError("The sheet and its key must be two files.")
    entries = {
        number: {"id": item.record.id, "headline": item.headline, "systems": item.systems}
        for number, item in enumerate(items, 1)
    }
    with contextlib.ExitStack() as stack:
        for location in map(storage.path, (sheet, key)):
            location.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(storage.lock_output(location))
            if location.exists():
                raise UserError(
                    f"{location} already exists, and may be in use. Choose another name, or remove it."
                )
        storage.write_json(key, {"format_version": _FORMAT_VERSION, "items": entries})
        # Without the byte-order mark, Excel does not read UTF-8.
        storage.write_bytes(sheet, _sheet_text(items).encode("utf-8-sig"))


def _sheet_text(items: Sequence[Item]) -> str:
    """Returns the sheet as CSV. Each article's text appears once, beside its first headline, and the
    "story" column numbers the articles."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(_COLUMNS)
    stories: dict[str, int] = {}
    for number, item in enumerate(items, 1):
        article = "" if item.record.id in stories else item.record.article.strip()
        if len(article) > _MAX_CELL_CHARACTERS:
            log.warning(
                "Cut article %s to the %d characters that fit a cell.", item.record.id, _MAX_CELL_CHARACTERS
            )
        story = stories.setdefault(item.record.id, len(stories) + 1)
        writer.writerow(
            [
                number,
                story,
                for_spreadsheet(article[:_MAX_CELL_CHARACTERS]),
                for_spreadsheet(item.headline),
                "",
            ]
        )
    return text.getvalue()


def score_sheets(
    key: storage.PathLike, sheets: Sequence[str], min_votes: int | None = None, encoding: str | None = None
) -> dict[str, Any]:
    """Scores one filled sheet for each rater. Rates and agreement run from 0 to 100.

    A headline is "qualified" if it has `min_votes` yes votes: by default 2, or 1 if there is one rater. It is
    "unanimous" if every rater voted yes. "per_vote" is the share of all votes that are yes. Items that any
    rater left blank are left out, and counted as "unrated".
    """
    if len(set(map(storage.path, sheets))) < len(sheets):
        raise UserError("A sheet is given twice. Give one for each rater.")
    raters = len(sheets)
    min_votes = min(2, raters) if min_votes is None else min_votes
    if not 1 <= min_votes <= raters:
        raise UserError(f"--min-votes must be from 1 to the number of sheets, {raters}; got {min_votes}.")
    items = _read_key(key)
    ballots = [_read_votes(sheet, items, encoding) for sheet in sheets]
    votes = {n: sum(ballot[n] for ballot in ballots) for n in items if all(n in ballot for ballot in ballots)}
    if not votes:
        raise UserError("No headline was rated on every sheet. Write yes or no in the `usable` column.")
    by_system = defaultdict(list)
    for number, count in votes.items():
        for system in items[number]["systems"]:
            by_system[system].append(count)
    return {
        "systems": {
            system: {
                "headlines": len(counts),
                "qualified": 100 * sum(count >= min_votes for count in counts) / len(counts),
                "unanimous": 100 * counts.count(raters) / len(counts),
                "per_vote": 100 * sum(counts) / (raters * len(counts)),
            }
            for system, counts in sorted(by_system.items())
        },
        "raters": raters,
        "min_votes": min_votes,
        "unrated": len(items) - len(votes),
        **_agreement(np.array(list(votes.values())), raters),
    }


def _agreement(yes: np.ndarray, raters: int) -> dict[str, float | None]:
    """Returns the raters' pairwise agreement and Fleiss' kappa, each None where it is undefined.

    `yes` holds the number of yes votes, [item].
    """
    if raters < 2:
        return {"agreement": None, "kappa": None}
    observed = float(1 - 2 * np.mean(yes * (raters - yes)) / (raters * (raters - 1)))
    share = float(yes.mean() / raters)
    by_chance = share**2 + (1 - share) ** 2
    kappa = (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None
    return {"agreement": 100 * observed, "kappa": kappa}


def _read_key(location: storage.PathLike) -> dict[str, dict[str, Any]]:
    try:
        key = json.loads("".join(read_text_lines(str(location))))
        version = int(key["format_version"])
        items = {
            n: {"headline": item["headline"], "systems": item["systems"]} for n, item in key["items"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{location} is not a key from `kh-jax rate sheet`. Give the key first.") from None
    if version > _FORMAT_VERSION:
        raise UserError(f"{location} has format version {version}, which is too new. Upgrade kh_jax.")
    return items


def _read_votes(sheet: str, items: Mapping[str, dict[str, Any]], encoding: str | None) -> dict[str, int]:
    # The sheet goes through the reader for tables of articles. That reader requires an "article" column, so
    # the vote is mapped to it.
    options = ReadOptions(None, encoding, {"article": "usable", "headline": "headline", "id": "item"})
    try:
        rows = list(read_rows([Source(sheet)], options, Tally()))
    except UserError as error:
        if not (columns := re.search(r"Its columns are: .*?'(, \.\.\.)?\.", str(error))):
            raise
        raise UserError(
            f"{sheet} needs the columns item, headline and usable. {columns[0]} Save the filled sheet as CSV."
        ) from None
    votes, seen = {}, set()
    for row in rows:
        if row.fault:
            raise UserError(f"{row.where}: {row.fault}.")
        if "headline" not in row.cells:
            raise UserError(
                f"{sheet} lacks the columns item, headline and usable. Save the filled sheet as CSV."
            )
        number = _item_number(as_text(row.cells["id"])) if row.has_own_id else ""
        vote = as_text(row.cells["article"]).strip().lower().removesuffix(".0")
        if number not in items:
            if vote not in _VOTES:  # A note, or a row of some other kind.
                continue
            raise UserError(
                f"{row.where}: the key has no item {number!r}. Leave the item column as it was, and use the "
                "key made with this sheet."
            )
        if _letters(as_text(row.cells["headline"])) != _letters(items[number]["headline"]):
            raise UserError(f"Item {number!r} of {sheet} is not the key's. Use the key made with this sheet.")
        if number in seen:
            raise UserError(f"{sheet} has item {number} twice. Give each rater a copy of their own.")
        seen.add(number)
        if vote and vote not in _VOTES:
            raise UserError(f"Item {number} of {sheet} has the vote {vote!r}. Write yes or no.")
        if vote:
            votes[number] = _VOTES[vote]
    return votes


def _item_number(cell: str) -> str:
    """Undoes a spreadsheet's number formatting, so that "3.0" gives "3"."""
    try:
        return f"{float(cell):.15g}"
    except ValueError:
        return cell.strip()


def _letters(text: str) -> str:
    """Returns the text's ASCII letters, which survive a spreadsheet's changes of encoding and quoting."""
    return re.sub(r"[^A-Za-z]", "", unicodedata.normalize("NFC", text))
