"""Rewards of 0 or 1 that a recipe can name. A row with no usable answer is skipped."""

import json
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from treadle.errors import brief
from treadle.progress import note

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_THINKING = re.compile(r"\s*<think>(?:(?!</?think>).)+</think>(?!.*</?think>)\s*\S", re.DOTALL)


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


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
        texts = filter(None, (_plain(choice) for choice in choices if choice is not None))
        if not (wanted := list(filter(usable, texts))):
            return None
        return float(any(same(_plain(_text(completion)), each) for each in wanted))

    return [score(*pair) for pair in zip(completions, answers, strict=True)]


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    return _compare(completions, answer, lambda text, wanted: text == wanted)


def contains_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    def contains(text: str, wanted: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", text, re.IGNORECASE))

    return _compare(completions, answer, contains)


def last_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    def numbers(text: str) -> list[Decimal]:
        return [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)]

    def right(wanted: str) -> list[Decimal]:
        return numbers(wanted.rpartition("####")[2])

    unusable: set[str] = set()

    # Not an error: mending the row would change the data, and the run could not be resumed.
    def usable(wanted: str) -> bool:
        if len(right(wanted)) != 1 and wanted not in unusable:
            unusable.add(wanted)
            note(f"last_number skips the answer {brief(wanted)}: not one number such as 1,234.5")
        return wanted not in unusable

    return _compare(completions, answer, lambda t, w: numbers(t)[-1:] == right(w), usable)


def think_format(completions: list[Any]) -> list[float]:
    return [float(bool(_THINKING.match(_text(completion)))) for completion in completions]


def valid_json(completions: list[Any]) -> list[float]:
    def parses(text: str) -> bool:
        try:
            return isinstance(json.loads(text), dict | list)
        except (ValueError, RecursionError):
            return False

    return [float(parses(_text(completion))) for completion in completions]


BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (exact_match, contains_answer, last_number, think_format, valid_json)
}
