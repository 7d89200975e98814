"""Finds and parses English numbers, written in digits or in words.

So "$5m" and "five million" have the same value, while "£5m" differs in currency and "-5 million" in sign.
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
_ONE_TO_NINE = "|".join(word for word, value in _WORDS.items() if 0 < value < 10)
_LONG_SCALES = "|".join(word for word in _SCALES if len(word) > 1)
_DENOMINATORS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fifth": 5, "eighth": 8, "tenth": 10}
# Unicode's "vulgar fractions", which are single characters.
_VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
# Matches "1/2" or "3/16". It allows only common denominators, because "9/11" and "24/7" are not fractions.
_SLASHED = r"(?:1[/⁄]2|[12][/⁄]3|[13][/⁄]4|[1-4][/⁄]5|[1357][/⁄]8|[12]?[13579][/⁄](?:16|32))(?![\d/])"
# An optional sign and currency, the number itself, and an optional scale ("million", "m") or ordinal ending.
# The number is one of, in the order of the branches: "1 1/2" or "1½"; "1,200.5" or ".5"; "two-thirds" or the
# "half" of "half a million"; "twenty-one"; the "a" of "a dozen".
_NUMBER = re.compile(
    rf"""(?P<sign> (?<![^\s(\[<>~≈≤≥]) [-−–+] (?=[$£€¥]?\.?\d) | \bminus[ ] )?
         (?P<currency> (?:\b(?:US|HK|NZ|[ACS]))?\$ | [£€¥₹₽₩₪₺₦] | \b(?:USD|GBP|EUR|JPY) )? (?(currency)[ ]?)
         (?: (?<![\d/]) (?:(?P<whole>\d+)(?:[- ]|(?=[{_VULGAR}])))? (?P<fraction> [{_VULGAR}] | {_SLASHED} )
           | (?P<digits> \d{{1,3}}(?:,\d{{3}})+(?!\d)(?:\.\d+)?
                       | \d+(?:\.\d+|,\d\d?(?![\d,]))? | (?<![\w.])\.\d+ )
           | \b(?: (?P<count>one|two|three|four|nine|an?(?=[ ]\w+[ ]of\b))[-\ ] | (?=half[ ](?:of|an?)\b) )
             (?P<part>{"|".join(_DENOMINATORS)})s?\b (?:[ ]a(?=[ ]\w+illion))?
           | \b(?P<words> (?:{_TENS.replace(" ", "|")})[-\ ](?:{_ONE_TO_NINE}) | {"|".join(_WORDS)} )\b
           | \ba(?=\s(?:dozen|hundred|thousand|million|billion|trillion)\b) )
         (?P<scales> (?:[-\s]?(?:{_LONG_SCALES})\b)+ | [kmbt]\b | (?<=\d)(?:st|nd|rd|th)\b )?""",
    re.VERBOSE | re.IGNORECASE,
)
_RANGE_LINK = re.compile(r"\s*(?:-|–|to|and|or)\s*", re.IGNORECASE)
# Each unit or currency, with a pattern for its symbol and its names. "pounds" covers both money and weight.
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
# Any of `_MEASURES` as a whole word, each in its own group.
_MEASURE = re.compile(
    f"[- \u00a0\u202f\n]*(?:{'|'.join(f'({each})' for each in _MEASURES.values())})(?![^\\W\\d])", re.I
)
_NEXT_WORD = re.compile(r"[ -]([^\W\d]+)")
_PRECISION = Decimal("1e-6")


@dataclass(frozen=True)
class Number:
    """A number that was found in a text. The examples are for "-$1.5 million".

    Attributes:
        text: the number without its sign and measure, "1.5 million".
        digits: its digits, "1.5". It is "" for a number in words.
        face: its value before any scale word is applied, -1.5.
        value: its full value, -1,500,000.
        measure: its unit or currency, "dollars", or "" if it has none.
        full: the number with its sign and measure, "-$1.5 million".
        next_word: the word after it, which is what a number without a measure may be counting.
    """

    text: str
    digits: str
    face: Decimal
    value: Decimal
    measure: str
    full: str
    next_word: str


def find_numbers(text: str) -> list[Number]:
    """Returns every number in order, including those inside words such as "G7", "1986/87" and "3rd".

    The two ends of a range share their measure. So the first number of "5 to 6 million tonnes" is listed
    twice: as 5, and as 5 million tonnes.
    """
    numbers: list[Number] = []
    previous_end = 0
    for match in _NUMBER.finditer(text):
        face, scale = _face_value(match), 1
        if match["sign"] not in (None, "+"):
            face = -face
        for word in _split(match["scales"] or ""):
            scale *= _SCALES.get(word, 1)
        measure_match = None if match["currency"] else _MEASURE.match(text, match.end())
        measure = (
            _measure_name(measure_match or _MEASURE.match(match["currency"] or "")) or match["currency"] or ""
        )
        if numbers and _RANGE_LINK.fullmatch(text, previous_end, match.start()):
            range_start = numbers[-1]
            measure = measure or range_start.measure
            if range_start.face == range_start.value < face and (scale > 1 or measure != range_start.measure):
                numbers.append(
                    replace(
                        range_start, value=range_start.face * scale, measure=range_start.measure or measure
                    )
                )
        bare = text[max(match.start(), match.end("sign"), match.end("currency")) : match.end()].strip()
        following = _NEXT_WORD.match(text, match.end())
        full = text[match.start() : (measure_match or match).end()]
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


def _face_value(match: re.Match[str]) -> Decimal:
    if digits := match["digits"]:
        return Decimal(re.sub(r",(?=\d{3})", "", digits).replace(",", "."))
    if fraction := match["fraction"]:
        numerator, denominator = re.split("[/⁄]", unicodedata.normalize("NFKC", fraction))
        return Decimal(match["whole"] or 0) + (Decimal(numerator) / Decimal(denominator)).quantize(_PRECISION)
    if part := match["part"]:
        return (
            Decimal(_WORDS.get((match["count"] or "").lower(), 1)) / _DENOMINATORS[part.lower()]
        ).quantize(_PRECISION)
    return Decimal(sum(_WORDS.get(word, 0) for word in _split(match["words"] or "one")))


def _measure_name(match: re.Match[str] | None) -> str:
    return list(_MEASURES)[match.lastindex - 1] if match and match.lastindex else ""


def _split(text: str) -> list[str]:
    return text.lower().replace("-", " ").split()
