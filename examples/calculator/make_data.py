"""Writes worked examples for SFT, and questions for GRPO."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools import calculate
from treadle import tool_schema

WORDINGS = {
    "Add {b} to {a}.": "+",
    "I have {a} coins and get {b} more. How many is that?": "+",
    "Subtract {b} from {a}.": "-",
    "I have {a} coins and spend {b}. How many are left?": "-",
    "Multiply {a} by {b}.": "*",
    "{a} boxes hold {b} coins each. How many is that?": "*",
}
Row = dict[str, Any]


def problems(count: int, seed: int) -> Iterator[tuple[str, str]]:
    rng = random.Random(seed)
    for _ in range(count):
        a, b, wording = rng.randint(500, 999), rng.randint(11, 499), rng.choice(list(WORDINGS))
        yield wording.format(a=a, b=b), f"{a} {WORDINGS[wording]} {b}"


def worked(question: str, expression: str) -> Row:
    call = {"name": "calculate", "arguments": {"expression": expression}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": str(calculate(expression))},
        {"role": "assistant", "content": f"It is {calculate(expression)}."},
    ]
    return {"messages": messages, "tools": [tool_schema(calculate)]}


def asked(question: str, expression: str) -> Row:
    return {"prompt": [{"role": "user", "content": question}], "answer": calculate(expression)}


folder = Path(__file__).parents[2] / "runs/calculator-data"
folder.mkdir(parents=True, exist_ok=True)
for seed, (name, count, row) in enumerate(
    [("sft", 32, worked), ("train", 64, asked), ("test", 48, asked)]
):
    lines = (json.dumps(row(*problem)) + "\n" for problem in problems(count, seed))
    (folder / f"{name}.jsonl").write_text("".join(lines))
