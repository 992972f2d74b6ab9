import operator
import re
from typing import Any

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Computes a sum, a difference or a product.

    Args:
        expression: Such as 12 * 34.
    """
    if not (found := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("write two whole numbers with +, - or * between them")
    return int(OPERATORS[found[2]](int(found[1]), int(found[3])))


def correct(completions: list[list[dict[str, Any]]], answer: list[int]) -> list[float]:
    """Whether the last message names the right number, and no other."""
    said = (re.findall(r"-?\d+", messages[-1]["content"]) for messages in completions)
    return [float(numbers == [str(right)]) for numbers, right in zip(said, answer, strict=True)]
