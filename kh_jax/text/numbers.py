"""Reads English numbers, in digits or in words, so that "$5m" and "five million" compare equal,
and "£5m" and "-5 million" do not.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal

_SMALL = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_SMALL_ORDINALS = """
    first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {
    **{word: value for value, word in enumerate(_SMALL.split())},
    **{word: value for value, word in enumerate(_SMALL_ORDINALS.split(), 1)},
    **{form: 10 * tens for tens, word in enumerate(_TENS.split(), 2) for form in (word, word[:-1] + "ieth")},
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    **dict.fromkeys(["thousand", "k"], 10**3),
    **dict.fromkeys(["million", "mln", "mil", "mn", "m"], 10**6),
    **dict.fromkeys(["billion", "bln", "bil", "bn", "b"], 10**9),
    **dict.fromkeys(["trillion", "trln", "tn", "t"], 10**12),
}
_UNITS = "|".join(word for word, value in _WORDS.items() if 0 < value < 10)
_LONG_SCALES = "|".join(word for word in _SCALES if len(word) > 1)
_PARTS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
# Only these denominators: "9/11" and "24/7" are no fractions.
_SLASHED = r"(?:1[/⁄]2|[12][/⁄]3|[13][/⁄]4|[1-4][/⁄]5|[1357][/⁄]8|[12]?[13579][/⁄](?:16|32))(?![\d/])"
_NUMBER = re.compile(
    rf"""(?P<sign> (?<![^\s(\[<>~≈≤≥]) [-−–+] (?=[$£€¥]?\.?\d) | \bminus[ ] )?
         (?P<currency> (?:\b(?:US|HK|NZ|[ACS]))?\$ | [£€¥₹₽₩₪₺₦] | \b(?:USD|GBP|EUR|JPY) )? (?(currency)[ ]?)
         (?: (?<![\d/]) (?:(?P<whole>\d+)(?:[- ]|(?=[{_VULGAR}])))? (?P<fraction> [{_VULGAR}] | {_SLASHED} )
           | (?P<digits> \d{{1,3}}(?:,\d{{3}})+(?!\d)(?:\.\d+)?
                       | \d+(?:\.\d+|,\d\d?(?![\d,]))? | (?<![\w.])\.\d+ )
           | \b(?: (?P<count>one|two|three|four|nine|an?(?=[ ]\w+[ ]of\b))[-\ ] | (?=half[ ](?:of|an?)\b) )
             (?P<part>{"|".join(_PARTS)})s?\b (?:[ ]a(?=[ ]\w+illion))?
           | \b(?P<words> (?:{_TENS.replace(" ", "|")})[-\ ](?:{_UNITS}) | {"|".join(_WORDS)} )\b
           | \ba(?=\s(?:dozen|hundred|thousand|million|billion|trillion)\b) )
         (?P<scales> (?:[-\s]?(?:{_LONG_SCALES})\b)+ | [kmbt]\b | (?<=\d)(?:st|nd|rd|th)\b )?""",
    re.VERBOSE | re.IGNORECASE,
)
_RANGE_LINK = re.compile(r"\s*(?:-|–|to|and|or)\s*", re.IGNORECASE)
# What a figure measures, by the sign before it or the words after it. A pound is money or weight.
_MEASURES = {
    "points": r"(?:percentage|pct)[ ]points?",
    "percent": r"%|per[ ]?cent|pct",
    "dollars": r"\w*\$|usd|(?:\w\.\w\.[ ]|\w+ian[ ]|us[ ])?(?:dollars?|dlrs?)",
    "cents": r"cents?|cts?",
    "pounds": r"£|gbp|stg|pounds?|lbs?",
    "euros": r"€|eur|euros?",
    "yen": r"¥|jpy|yen|yuan",
    "rupees": r"₹|rupees?",
    "roubles": r"₽|ro?ubles?",
    "celsius": r"(?:°|degrees?[ ])[ ]?c(?:elsius)?",
    "fahrenheit": r"(?:°|degrees?[ ])[ ]?f(?:ahrenheit)?",
    "km/h": r"km/h|kph",
    "mph": r"mph",
    "km": r"km|kilomet(?:er|re)s?",
    "miles": r"miles?",
    "metres": r"met(?:er|re)s?",
    "feet": r"f(?:oo|ee)?t",
    "kg": r"kg|kilo(?:gram)?s?",
    "tons": r"tons?|tonnes?",
    "years": r"years?|yrs?",
    "months": r"months?|mths?",
    "weeks": r"weeks?",
    "days": r"days?",
    "hours": r"hours?|hrs?",
    "minutes": r"minutes?|mins?",
}
_MEASURE = re.compile(
    f"[- \u00a0\u202f\n]*(?:{'|'.join(f'({each})' for each in _MEASURES.values())})(?![^\\W\\d])", re.I
)
_NEXT_WORD = re.compile(r"[ -]([^\W\d]+)")
_PLACES = Decimal("1e-6")


@dataclass(frozen=True)
class Number:
    """For "-$1.5 million": `face` is -1.5, `value` is -1,500,000, `digits` is "1.5" and `measure` "dollars".
    `text` is "1.5 million", and `full` has the sign and the measure too. Words have no `digits`. `next_word`
    is what a number with no measure may count."""

    text: str
    digits: str
    face: Decimal
    value: Decimal
    measure: str
    full: str
    next_word: str


def find_numbers(text: str) -> list[Number]:
    """Every number, in order, those inside words ("G7", "1986/87", "3rd") included. The first number of
    "5 to 6 million tonnes" is listed twice: as 5 and as 5 million tonnes. A range shares its measure."""
    numbers: list[Number] = []
    previous_end = 0
    for match in _NUMBER.finditer(text):
        face, scale = _face(match), 1
        if match["sign"] not in (None, "+"):
            face = -face
        for word in _split(match["scales"] or ""):
            scale *= _SCALES.get(word, 1)
        after = None if match["currency"] else _MEASURE.match(text, match.end())
        measure = _measure_name(after or _MEASURE.match(match["currency"] or "")) or match["currency"] or ""
        if numbers and _RANGE_LINK.fullmatch(text, previous_end, match.start()):
            lower = numbers[-1]
            measure = measure or lower.measure
            if lower.face == lower.value < face and (scale > 1 or measure != lower.measure):
                numbers.append(replace(lower, value=lower.face * scale, measure=lower.measure or measure))
        bare = text[max(match.start(), match.end("sign"), match.end("currency")) : match.end()].strip()
        following = _NEXT_WORD.match(text, match.end())
        full = text[match.start() : (after or match).end()]
        numbers.append(
            Number(
                bare,
                match["digits"] or "",
                face,
                face * scale,
                measure,
                full,
                following[1] if following else "",
            )
        )
        previous_end = match.end()
    return numbers


def _face(match: re.Match[str]) -> Decimal:
    if digits := match["digits"]:
        return Decimal(re.sub(r",(?=\d{3})", "", digits).replace(",", "."))
    if fraction := match["fraction"]:
        over, under = re.split("[/⁄]", unicodedata.normalize("NFKC", fraction))
        return Decimal(match["whole"] or 0) + (Decimal(over) / Decimal(under)).quantize(_PLACES)
    if part := match["part"]:
        return (Decimal(_WORDS.get((match["count"] or "").lower(), 1)) / _PARTS[part.lower()]).quantize(
            _PLACES
        )
    return Decimal(sum(_WORDS.get(word, 0) for word in _split(match["words"] or "one")))


def _measure_name(match: re.Match[str] | None) -> str:
    return list(_MEASURES)[match.lastindex - 1] if match and match.lastindex else ""


def _split(text: str) -> list[str]:
    return text.lower().replace("-", " ").split()
