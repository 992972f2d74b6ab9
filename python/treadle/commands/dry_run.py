"""`treadle train --dry-run`: what a recipe would feed the model, without weights or a run."""

import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from treadle.base.errors import naming, printable
from treadle.base.progress import note
from treadle.checkpoint.folder import check_output
from treadle.checkpoint.history import History
from treadle.checkpoint.storage import stored_pins
from treadle.data.columns import IGNORE, fold
from treadle.data.dataset import Dataset
from treadle.data.preferences import SIDES
from treadle.data.sets import Prompt, open_dataset
from treadle.data.splits import open_splits
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.model.teacher import open_teacher, teacher_weights
from treadle.recipe.columns import STARTS, SYSTEMS
from treadle.recipe.schema import Recipe
from treadle.rewards.calls import Rewards
from treadle.rewards.runners import TrainerState
from treadle.roles.launch import check_layouts

_ROWS_SHOWN = 3
_RUNS_SHOWN = 40
_CHARACTERS_SHOWN = 1200
if TYPE_CHECKING:
    from treadle.agents.player import Player

_NOUNS = {"examples": "row", "pairs": "pair", "prompts": "prompt"}
_WRONG_ANSWER = "I do not know."
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"


def dry_run(recipe: Recipe, *, all_rows: bool, afresh: bool) -> None:
    check_output(output := Path(recipe.output))
    history = History(recipe, afresh=afresh)
    recipe, pins = history.resumed(recipe), stored_pins(output) if history.resumes else Pins()
    held_out = "data.eval_split" if recipe.data.eval_split else "data.eval_path"
    splits = zip(("data.path", held_out), open_splits(recipe, pins), strict=True)
    # A source of random weights fetches the config and the tokenizer alone.
    outline = recipe.model.model_copy(update={"init": "random"})
    source = Source.from_settings(recipe.model_copy(update={"model": outline}), pins)
    _ = source.info
    teacher = open_teacher(recipe, source, weights=False)
    _check_model(recipe, source, teacher)
    sets = {
        key: open_dataset(recipe, rows, source, teacher, all_rows) for key, rows in splits if rows
    }
    data = sets["data.path"]
    shown = _rows_to_show(data)
    _print(f"{recipe.task} on {source.name}")
    for index in [] if recipe.grpo.agent else shown:
        for item in data.at(index)[:_ROWS_SHOWN]:
            where = data.rows.where(index)
            sides = zip(SIDES, item, strict=True) if isinstance(item, tuple) else [("", item)]
            for side, sequence in sides:
                _show_row(sequence, f"{where}, {side}" if side else where, source)
    for key, described in sets.items():
        _print("", *_statistics(key, described, recipe))
    _print("", _extent(recipe, data))
    if needed := recipe.needs.rewards:
        rewards = Rewards.for_run(needed, source, data, sets.get(held_out))
        prompts = [prompt for index in shown for prompt in data.at(index)]
        from treadle.training.stream import open_player

        with closing(rewards), ExitStack() as stack:
            player = open_player(recipe, source, rewards, stack)
            _print("", *_try_rewards(rewards, player, prompts, recipe, source))


def _check_model(recipe: Recipe, source: Source, teacher: Source | None) -> None:
    """The adapters and the layouts, as a run checks them."""
    source.check_adapters()
    taught_by = teacher_weights(recipe, teacher, "cpu") if teacher else None
    check_layouts(recipe, source.weights(device="cpu"), taught_by)
    for remark in recipe.idle():
        note(remark)


def _print(*lines: str, green: bool = False) -> None:
    """All output passes here, so that no text of the user's reaches the terminal as a command."""
    colour = green and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
        print(f"{_GREEN}{text}{_PLAIN}" if colour else text)


def _short(where: str) -> str:
    return where.removeprefix(f"{Path.cwd()}/")


def _rows_to_show(data: Dataset[Any]) -> list[int]:
    """The first row of each shape, since a fault of one shape shows in no other."""
    candidates = itertools.chain(data.rows.probes.kinds, range(len(data.rows)))
    shown: set[int] = set()
    for index in filter(data.length, candidates):
        shown.add(index)
        if len(shown) == _ROWS_SHOWN:
            break
    return sorted(shown)


def _show_row(item: Any, where: str, source: Source) -> None:
    ids, is_prompt = item.ids, isinstance(item, Prompt)
    # Nothing predicts the first token.
    learned = [False] * len(ids) if is_prompt else [False, *(x != IGNORE for x in item.labels[1:])]
    targets = "" if is_prompt else f", {sum(learned):,} of them learned"
    _print("", f"{_short(where)}: {len(ids):,} tokens{targets}")
    start = 0
    for is_target, run in itertools.islice(itertools.groupby(learned), _RUNS_SHOWN):
        end = start + len(list(run))
        spelt = [*ids[:start], *item.labels[start:end]] if is_target else ids
        for line in _lines(_spell(spelt, start, end, source)):
            _print(f"  {'learn' if is_target else '':5} | {line}", green=is_target)
        start = end
    if start < len(ids):
        _print(f"  and {len(ids) - start:,} more tokens")


def _spell(ids: Sequence[int], start: int, end: int, source: Source) -> str:
    if not source.has_tokenizer:
        return " ".join(map(str, ids[start:end]))
    # A decoder may drop the space that a text starts with, so a run is decoded after a few tokens.
    lead = max(0, start - 8)
    before, text = (source.tokenizer.decode(ids[lead:stop], special=True) for stop in (start, end))
    return text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071


def _lines(text: str) -> list[str]:
    """Each ends in a visible \\n, which a backslash of the text's own cannot be taken for."""
    if (hidden := len(text) - _CHARACTERS_SHOWN) > 0:
        half = _CHARACTERS_SHOWN // 2
        return [*_lines(text[:half]), f"... {hidden:,} characters ...", *_lines(text[-half:])]
    *whole, last = text.replace("\\", "\\\\").split("\n")
    return [f"{line}\\n" for line in whole] + [last] * bool(last)


def _statistics(key: str, data: Dataset[Any], recipe: Recipe) -> Iterator[str]:
    lengths, count = sorted(data.lengths), len(data.rows)
    if data.sample:
        dropped = f"{data.sample.count(0):,} of a sample of {len(data.sample):,} dropped"
        yield f"{key}: {count:,} rows, {dropped}; --all-rows checks every row"
    else:
        yield f"{key}: {count:,} rows, {len(lengths):,} kept, {count - len(lengths):,} dropped"
    median, high = (lengths[math.ceil(share * len(lengths)) - 1] for share in (0.5, 0.95))
    yield (
        f"  tokens in a {_NOUNS[recipe.needs.rows]}: least {lengths[0]:,}, "
        f"median {median:,}, mean {fmean(lengths):,.1f}, 95th percentile {high:,}, "
        f"most {lengths[-1]:,}"
    )
    if not recipe.needs.sampler:
        yield f"  learned: {data.targets:,} of {sum(lengths):,} tokens"
    if others := [name for name in data.columns if not data.rows.is_read(name)]:
        use = "columns for rewards" if recipe.needs.rewards else "columns that are not read"
        yield f"  {use}: {', '.join(others[:40])}"
    yield from (f"  {remark}" for remark in data.remarks)


def _extent(recipe: Recipe, data: Dataset[Any]) -> str:
    train, pack = recipe.train, recipe.data.pack_length
    unit = f"packs of {pack:,} tokens" if pack else f"{_NOUNS[recipe.needs.rows]}s"
    steps = train.steps or data.order(recipe).batches_left(0)
    about = "about " if data.sample and train.epochs else ""
    return f"The run takes {about}{steps:,} steps of {train.batch_size:,} {unit}."


def _try_rewards(
    rewards: Rewards, player: "Player | None", prompts: list[Prompt], recipe: Recipe, source: Source
) -> Iterator[str]:
    """One call of each function, on whole groups that take a row's own answer and a wrong one."""
    from treadle.engine import Completion, Group

    n = recipe.sampling.num_generations
    made_up = [_made_up(prompt, source) for prompt in prompts]
    groups = [
        Group(prompt.ids, [Completion(pair[member % 2]) for member in range(n)])
        for prompt, pair in zip(prompts, made_up, strict=True)
    ]
    begun = [player.rehearse(prompt) for prompt in prompts for _ in range(n)] if player else []
    for (episode, _), each in zip(begun, (c for g in groups for c in g.completions), strict=False):
        episode.messages = [{"role": "assistant", "content": source.completion_text(each.ids)}]
    if begun and not recipe.grpo.agent:
        yield "With its tools, the first episode begins:"
        yield from (*source.tokenizer.decode(begun[0][1], special=True).split("\n"), "")
    with naming("on made-up completions"):
        state = TrainerState(0, recipe.train.steps or 1)
        values = rewards.score(prompts, groups, state, [episode for episode, _ in begun]).values
    yield "Rewards for made-up completions:"
    for place, (prompt, pair) in enumerate(zip(prompts, made_up, strict=True)):
        yield f"  {_short(prompt.row.where)}"
        for member, ids in enumerate(pair):
            given = (by_sample[place * n + member] for by_sample in values)
            scores = (
                f"{name} {'None' if value is None else f'{value:g}'}"
                for name, value in zip(rewards.names, given, strict=True)
            )
            text = prompt.opened + source.completion_text(ids) if source.has_tokenizer else ids
            yield f"    {str(text)[:80]!r}: {', '.join(scores)}"


def _made_up(prompt: Prompt, source: Source) -> tuple[list[int], list[int]]:
    if not source.has_tokenizer:
        return prompt.ids[:8], prompt.ids[-1:]
    row = prompt.row.columns
    others = [value for name, value in row.items() if fold(name) not in (*STARTS, *SYSTEMS)]
    named = [value for name, value in row.items() if name.strip().lower() in ("answer", "solution")]
    completion = row.get("completion")
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    answers = (a for a in (completion, *named, *others[::-1]) if isinstance(a, str | int | float))
    answer, closer = str(next(answers, "42")), f"{prompt.opened[:1]}/{prompt.opened[1:].strip()}"
    if prompt.opened and closer not in answer:
        answer = f"...{closer}{answer}"
    right, wrong = (
        source.tokenizer.split(text)[0] + source.stop_tokens[:1] for text in (answer, _WRONG_ANSWER)
    )
    return right, wrong
