"""Rewards that a recipe can name. A row with no usable answer is skipped."""

import json
import unicodedata
from collections.abc import Callable
from typing import Any, NoReturn

import regex

from treadle.base.errors import brief
from treadle.base.progress import note
from treadle.rewards.numbers import Number, numbers, plain_digits, spelt_plainly

_OPEN, _CLOSE = "<think>", "</think>"
# What opens and closes reasoning: in most families, Mistral, Gemma 4 and gpt-oss.
_REASONING = {
    _OPEN: _CLOSE,
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>": "<|channel|>final<|message|>",
}
# The scripts in which nothing shows where a word ends. Korean joins its particles to the word.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "".join(rf"\p{{scx={script}}}" for script in _SCRIPTS)
_NUMERALS = "〇零一二三四五六七八九十百千万萬亿億两"
_JOINED = regex.compile(
    rf"[\w--[{_UNSPACED}]]{{2}}|.\p{{M}}|[{_NUMERALS}]{{2}}|\p{{Latin}}#", regex.V1
)
# What makes a number part of an expression, as in x + 2, \log 2 or 2y.
_BEFORE_TERM = regex.compile(r"(?:[-+*/^<>]|\\(?!boxed|text)[a-z]+\W?|\p{L}\()\s*$")
_AFTER_TERM = regex.compile(r"\s*[-+*=<>]|[a-z(](?!\p{L})|\s*\\(?!text|mathrm)[a-z]")


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _said(completion: Any) -> str:
    """What follows its reasoning: nothing, if that has not ended."""
    answer = _text(completion)
    for closer in _REASONING.values():
        answer = answer.rpartition(closer)[2]
    return "" if answer.lstrip().startswith(tuple(_REASONING)) else answer


def _plain(value: Any) -> str:
    # A column of integers with a gap comes back from pandas as floats.
    whole = isinstance(value, float) and value.is_integer()
    return unicodedata.normalize("NFC", str(int(value) if whole else value)).strip()


def _compare(
    completions: list[Any],
    answers: list[Any],
    same: Callable[[str, str], bool],
    usable: Callable[[str], bool] = bool,
) -> list[float | None]:
    def score(completion: Any, answer: Any) -> float | None:
        choices = answer if isinstance(answer, list) else [answer]
        if nested := [choice for choice in choices if isinstance(choice, list | dict)]:
            raise ValueError(f"the answer {brief(nested[0])} is not text or a number")
        choices = [*choices, *(json.dumps(each) for each in choices if isinstance(each, bool))]
        texts = filter(None, (_plain(choice) for choice in choices if choice is not None))
        if not (wanted := list(filter(usable, texts))):
            return None
        said = (_text(completion) if _CLOSE in each else _said(completion) for each in wanted)
        return float(any(map(same, map(_plain, said), wanted)))

    return [score(*pair) for pair in zip(completions, answers, strict=True)]


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    return _compare(completions, answer, lambda a, b: plain_digits(a) == plain_digits(b))


def contains_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    return _compare(completions, answer, _contains)


def _contains(text: str, wanted: str) -> bool:
    text, wanted = (_folded(spelt_plainly(each)) for each in (text, wanted))
    spans, own = numbers(text), numbers(wanted)
    is_number = [(n.start, n.end, n.is_plain) for n in own] == [(0, len(wanted), True)]
    is_code = regex.match(r"0\d", wanted)  # 7 is not 007.
    if is_number and not is_code:
        return any(own[0].equals(n) and _is_apart(text, n.start, n.end) for n in spans)
    inside = {at for number in spans for at in range(number.start + 1, number.end)}
    places = (m.span() for m in regex.finditer(regex.escape(wanted), text, overlapped=True))
    return any(inside.isdisjoint(place) and _is_apart(text, *place) for place in places)


def _folded(text: str) -> str:
    """Folding leaves the dot of a capital İ behind as a mark."""
    folded = unicodedata.normalize("NFC", text.casefold()).replace("i\u0307", "i")
    return " ".join(folded.replace("\u2019", "'").split())


def _is_apart(text: str, start: int, end: int) -> bool:
    """Whether a word may begin at `start`, and one end at `end`."""
    is_joined = any(at and _JOINED.fullmatch(text[at - 1 : at + 1]) for at in (start, end))
    return not is_joined and not text.startswith("++", end)


def last_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    unusable: set[str] = set()

    # Not an error: mending the row would change the data, and the run could not be resumed.
    def usable(wanted: str) -> bool:
        if not _one_number(wanted) and wanted not in unusable:
            unusable.add(wanted)
            note(f"last_number skips the answer {brief(wanted)}: not one number such as 1,234.5")
        return wanted not in unusable

    def same(text: str, wanted: str) -> bool:
        number, said = _one_number(wanted), numbers(spelt_plainly(text))
        return bool(number and said and number.equals(said[-1]))

    return _compare(completions, answer, same, usable)


def _one_number(answer: str) -> Number | None:
    """If the answer is one number with at most words or a unit around it."""
    text = spelt_plainly(answer.rpartition("####")[2])
    if len(found := numbers(text)) != 1 or not found[0].is_plain:
        return None
    before, after = text[: found[0].start], text[found[0].end :]
    is_term = _BEFORE_TERM.search(before) or _AFTER_TERM.match(after)
    return None if is_term else found[0]


def think_format(completions: list[Any]) -> list[float]:
    def is_formed(text: str) -> bool:
        thought, _, answer = text.lstrip().removeprefix(_OPEN).partition(_CLOSE)
        is_opened = text.lstrip().startswith(_OPEN)
        is_one_block = is_opened and text.count(_OPEN) == text.count(_CLOSE) == 1
        return is_one_block and bool(thought.strip() and answer.strip())

    return [float(is_formed(_text(completion))) for completion in completions]


def valid_json(completions: list[Any]) -> list[float]:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    def parses(text: str) -> bool:
        try:
            return isinstance(json.loads(text, parse_int=str, parse_constant=refuse), dict | list)
        except (ValueError, RecursionError):
            return False

    return [float(parses(_text(each)) or parses(_said(each))) for each in completions]


def soft_overlong_punishment(limit: int, cache: int | None) -> Callable[..., list[float]]:
    """Falls from 0 to -1 over the last `cache` tokens before `limit`, by default a fifth."""
    cache = cache or max(limit // 5, 1)

    def punish(completion_ids: list[list[int]]) -> list[float]:
        return [min(max((limit - cache - len(ids)) / cache, -1.0), 0.0) for ids in completion_ids]

    return punish


BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (exact_match, contains_answer, last_number, think_format, valid_json)
}
