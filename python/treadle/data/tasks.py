"""Generated tasks with checkable answers, named task:NAME/SPLIT, so examples need no files."""

import random
from collections.abc import Callable
from typing import Any

from treadle.base.errors import InputError, suggest
from treadle.recipe.sections import TASK_PREFIX

_Problem = tuple[str, str, str]  # A question, its answer, and a plausible wrong answer.


def _reverse(rng: random.Random) -> list[_Problem]:
    numbers = [str(number) for number in rng.sample(range(10_000, 100_000), 4096 + 256)]
    return [(number, number[::-1], number[:0:-1]) for number in numbers]


def _add(rng: random.Random) -> list[_Problem]:
    # The larger term is always first, so that no held-out sum is a training sum turned around.
    pairs = rng.sample([(a, b) for a in range(10, 60) for b in range(1, 10)], 450)
    return [(f"What is {a} + {b}?", str(a + b), str(a - b)) for a, b in pairs]


# Each task's distinct problems, how many of them are held out, and its system messages.
_TASKS: dict[str, tuple[Callable[[random.Random], list[_Problem]], int, list[dict[str, str]]]] = {
    "reverse": (_reverse, 256, []),
    "add": (_add, 32, [{"role": "system", "content": "Be brief."}]),
}


def generate_rows(name: str) -> list[dict[str, Any]]:
    """`train` and `test` share no problem. `sloppy` is `train`, mostly with wrong completions."""
    names = [f"{TASK_PREFIX}{t}/{split}" for t in _TASKS for split in ("train", "test", "sloppy")]
    if name not in names:
        raise InputError(f"unknown task {name}{suggest(name, names)}")
    task, split = name.removeprefix(TASK_PREFIX).split("/")
    generate, held_out, system = _TASKS[task]
    problems = generate(random.Random(task))
    chosen = problems[:held_out] if split == "test" else problems[held_out:]
    return [
        {
            "prompt": [*system, {"role": "user", "content": question}],
            "completion": [
                {"role": "assistant", "content": wrong if split == "sloppy" and i % 3 else answer}
            ],
            "answer": answer,
        }
        for i, (question, answer, wrong) in enumerate(chosen)
    ]
