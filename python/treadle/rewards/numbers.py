"""The numbers in a text, as people and models write them, in the digits of any script."""

import unicodedata
from fractions import Fraction
from typing import NamedTuple

import regex

_LONGEST, _LARGEST_EXPONENT = 400, 400
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63", "-")
    | dict.fromkeys("\u00a0\u2009\u202f", " ")
    | {"\u066b": ".", "\u066c": ",", "\u2044": "/"}
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_MULTIPLES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "lakh": 5, "crore": 7}
_MULTIPLES |= {"百": 2, "千": 3, "천": 3} | dict.fromkeys("万萬만", 4) | dict.fromkeys("亿億억", 8)

_DIGITS = r"(?:\d{1,3}(?:\ \d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,:'’]\d+)*|(?<![\w.])\.\d+)"  # noqa: RUF001
_BRACES = r"\{[^{}]{0,80}(?:\{[^{}]{0,80}\}[^{}]{0,80}){0,4}\}"
_EXPONENT = rf"(?:{_BRACES}|\([^()]{{0,80}}\)|-?\w+)"
_TERM = regex.compile(
    rf"""
    (?<=[\p{{L}})\]}}])(?P<index>[\^_]{_EXPONENT})  # The 2 of m^2 or x_2 is no number of its own.
    | (?P<symbol>(?:π|\\pi|\b[a-z])\ ?/\ ?)?
      (?P<minus>(?<=[{{(=$]\ ?)-\ |(?<![\p{{Latin}}\d)\]}}%])-(?:\ (?=\\))?)?(?:\\?\p{{Sc}})?
      (?:
        (?P<root>(?:{_DIGITS}\ ?)?(?:\\?sqrt(?:\[\d+\])?|[√∛])\ ?(?:{_DIGITS}|{_EXPONENT}))
        | (?:(?P<whole>\d+)\ ?)?\\[dtc]?frac\ ?(?P<over>{_BRACES}|\d)\ ?(?P<under>{_BRACES}|\d)
        | (?:(?P<whole>\d+)\ ?)?(?P<vulgar>[¼-¾⅐-⅞])
        | (?:(?P<whole>\d+)\ (?=\d/\d))?(?P<digits>{_DIGITS})(?:\ ?/\ ?(?P<under>{_DIGITS}))*
      )
      (?:[eE](?P<tens>[-+]?\d+)|\ ?(?:[×x*·]|\\times|\\cdot)\ ?10\^(?P<tens>{_EXPONENT})
        |(?:\^|\*\*(?=\d))(?!\{{?\\circ)(?P<power>{_EXPONENT}))?
      (?P<symbol>\ ?(?:π|\\pi\b))?
      (?:\ ?(?P<multiple>{"|".join(_MULTIPLES)})){{0,2}}
    """,  # noqa: RUF001
    regex.VERBOSE,
)
_WESTERN = regex.compile(r"(?:\d+|\d{1,3}(?:,\d{2})*(?:,\d{3})+|\d{1,3}(?:[ '’]\d{3})+)?(?:\.\d+)?")  # noqa: RUF001
_DECIMAL_COMMA = regex.compile(r"(?:\d+|\d{1,3}(?:[. ]\d{3})+)(?:,\d+)?")


class Number(NamedTuple):
    value: Fraction | None
    """None if it is no rational number, such as a root or a time."""
    scale: int
    """The part of the value that a word gives, such as "million"."""
    is_plain: bool
    """Whether it can be read in only one way."""
    start: int
    end: int

    def equals(self, other: "Number") -> bool:
        """A bare 5 equals "5 million", since the question may have asked how many millions."""
        if self.value is None or other.value is None:
            return False
        is_bare = 1 in (self.scale, other.scale)
        same_digits = self.value / self.scale == other.value / other.scale
        return self.value == other.value or (is_bare and same_digits)


def plain_digits(text: str) -> str:
    """With ASCII in place of other scripts' digits, and of full-width forms."""
    if text.isascii():
        return text
    text = regex.sub(r"[\uff01-\uff5e]", lambda found: chr(ord(found[0]) - 0xFEE0), text)
    return str(regex.sub(r"\d", lambda found: str(unicodedata.decimal(found[0], 0)), text))


def spelt_plainly(text: str) -> str:
    """The text in which `numbers` gives places."""
    # A full-width comma ends a clause, and groups no digits.
    text = plain_digits(text.replace("\uff0c", ", ")).translate(_SIGNS)
    text = regex.sub("[⁰¹²³⁴-⁹⁻]+", lambda found: f"^{{{found[0].translate(_RAISED)}}}", text)
    return text.replace("{,}", ",").replace(",\\!", ",").replace("\\,", " ")


def numbers(text: str) -> list[Number]:
    """Of a text that is `spelt_plainly`."""
    found: list[Number] = []
    for term in (term for term in _TERM.finditer(text) if not term["index"]):
        number = Number(*_reading(term), *term.span())
        last = found[-1] if found and found[-1].end == number.start else None
        if last and last.value and number.value and 0 < number.value < last.scale:  # As in 1万2千.
            total = last.value + (number.value if last.value > 0 else -number.value)
            found[-1] = Number(total, number.scale, number.is_plain, last.start, number.end)
        else:
            found.append(number)
    return found


def _reading(term: regex.Match[str]) -> tuple[Fraction | None, int, bool]:
    try:
        if term["root"] or term["symbol"] or len(term[0]) > _LONGEST:
            raise ValueError
        value, is_plain = _magnitude(term)
        if term["tens"]:
            value *= Fraction(10) ** _exponent(term["tens"])
        if term["power"]:
            value **= _exponent(term["power"])
    except (ValueError, ZeroDivisionError):
        return None, 1, False
    scale = 10 ** sum(_MULTIPLES[multiple] for multiple in term.captures("multiple"))
    return (-value if term["minus"] else value) * scale, scale, is_plain


def _magnitude(term: regex.Match[str]) -> tuple[Fraction, bool]:
    if term["vulgar"]:
        value, is_plain = Fraction(unicodedata.numeric(term["vulgar"])).limit_denominator(10), True
    else:
        value, is_plain = _decimal(term["over"] or term["digits"])
    if len(term.captures("under")) > 1:  # A date.
        raise ValueError
    if term["under"]:
        value /= _decimal(term["under"])[0]
    return value + int(term["whole"] or 0), is_plain


def _decimal(text: str) -> tuple[Fraction, bool]:
    digits = text.strip("{} ")
    sign, digits = (-1, digits[1:]) if digits.startswith("-") else (1, digits)
    if _WESTERN.fullmatch(digits):
        return sign * Fraction(regex.sub(r"[^\d.]", "", digits)), True
    if _DECIMAL_COMMA.fullmatch(digits):  # Or else a list.
        return sign * Fraction(regex.sub(r"[. ]", "", digits).replace(",", ".")), False
    raise ValueError


def _exponent(text: str) -> int:
    if abs(exponent := int(text.strip("{}()"))) > _LARGEST_EXPONENT:
        raise ValueError
    return exponent
