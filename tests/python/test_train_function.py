"""`treadle.train` on a program's own objects, and several sources of data."""

import asyncio
import functools
import random
from collections import Counter
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
import treadle
from samples import LLAMA, chat, outcome, read_jsonl, sft_recipe, token_rows, write_jsonl
from treadle.data.mixture import Mixture
from treadle.data.order import Order
from treadle.rewards.code_digest import code_digest

CHATS = [{"messages": chat(f"{n}?", f"{n}!"), "id": n} for n in range(6)]
PROMPTS = [{"prompt": f"{n}?", "answer": n} for n in range(6)]
PAIRS = [{"prompt": f"{n}?", "chosen": " a", "rejected": " b"} for n in range(6)]
KINDS = [list, datasets.Dataset.from_list, pandas.DataFrame]


def recipe(task="sft", output="run", **train):
    own = {"grpo": {"num_generations": 4, "max_completion_length": 4}} if task == "grpo" else {}
    settings = {"train": {"steps": 3, "batch_size": 2} | train, "optimizer.lr": 1e-2}
    return {"task": task, "output": Path(output), "model": {"config": LLAMA}} | settings | own


def evens(completion_ids, scale=1, **_):
    return [scale * sum(token % 2 == 0 for token in ids) for ids in completion_ids]


@pytest.mark.parametrize(("task", "rows"), [("sft", CHATS), ("grpo", PROMPTS), ("dpo", PAIRS)])
def test_every_kind_of_data_trains_as_its_file_does_and_resumes(cli, task, rows):
    more = {"rewards": evens} if task == "grpo" else {}
    train, test = write_jsonl("a.jsonl", rows[:4]), write_jsonl("b.jsonl", rows[4:])
    treadle.train(recipe(task, "file", eval_every=1), data=train, eval_data=test, **more)
    for number, kind in enumerate(KINDS):
        given = {"data": kind(rows[:4]), "eval_data": kind(rows[4:])} | more
        treadle.train(recipe(task, f"r{number}", steps=1, eval_every=1), **given)
        model = treadle.train(recipe(task, f"r{number}", eval_every=1), **given)
        assert model == Path(f"r{number}/model").absolute()
        assert outcome(f"r{number}") == outcome("file")
    with pytest.raises(treadle.InputError, match="different data set"):
        treadle.train(recipe(task, "r0", steps=4), data=rows[1:4], **more)
    assert "was given to treadle.train by a program" in cli.refused("train", "r0/recipe.yaml")


@pytest.mark.quick
def test_examples_and_prompts_take_the_same_data():
    source, rows = treadle.Source(config=LLAMA), token_rows()
    as_tensors = datasets.Dataset.from_list(rows).with_format("torch")
    as_arrays = pandas.DataFrame({"input_ids": [numpy.array(row["input_ids"]) for row in rows]})
    for data in (rows, as_tensors, as_arrays):
        assert [e.ids for e in treadle.Examples(data, source)] == [r["input_ids"] for r in rows]
    gaps = pandas.DataFrame([{"prompt": "a", "system": "s", "n": 1.5}, {"prompt": "b"}])
    assert [p.row.columns for p in treadle.Prompts(gaps.drop(columns="system"), source)] == [
        {"prompt": "a", "n": 1.5},
        {"prompt": "b"},
    ]
    with pytest.raises(treadle.InputError, match="data, row 2: it holds a object"):
        treadle.Examples([{"text": "a"}, {"text": object()}], source)


def test_rewards_may_be_lambdas_closures_and_partials_and_a_change_in_one_is_noticed(cli):
    calls = 0

    def counted(weight):
        def reward(completions, answer, **_):
            nonlocal calls
            calls += 1
            return [weight * n for n in answer]

        return reward

    def train(weight):
        rewards = [
            counted(weight),
            lambda completions: [1] * len(completions),
            functools.partial(evens, scale=2),
        ]
        treadle.train(recipe("grpo"), data=PROMPTS, rewards=rewards)

    train(2)
    train(2)
    assert calls == 3
    for line in read_jsonl("run/samples.jsonl"):
        assert line["rewards/reward"] == 2 * line["treadle/row"]["answer"]
        assert (line["rewards/<lambda>"], [line["rewards/evens"]]) == (
            1,
            evens([line["completion_ids"]], 2),
        )
    with pytest.raises(treadle.InputError, match=r"the code of grpo\.reward"):
        train(3)


def test_an_async_reward_works_and_times_out_inside_a_running_loop(cli):
    async def reward(completion_ids, trainer_state):
        await asyncio.sleep(100 * (trainer_state.global_step == 3))
        return evens(completion_ids)

    async def main(steps):
        treadle.train(
            recipe("grpo", steps=steps) | {"grpo.reward_timeout": 0.3}, data=PROMPTS, rewards=reward
        )

    asyncio.run(main(3))
    assert len(read_jsonl("run/metrics.jsonl")) == 3
    with pytest.raises(treadle.InputError, match="timed out"):
        asyncio.run(main(4))


def test_an_environment_and_an_agent_share_the_programs_state(cli, caller):
    seen = []

    class Game:
        def reset(self, answer, **_):
            self.answer = answer
            seen.append(answer)

    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: The other.
        """
        return a + b

    def reward(environments, **_):
        return [float(each.answer) for each in environments]

    own = recipe("grpo", steps=1) | {"model": {"path": caller}}
    treadle.train(own, data=PROMPTS, rewards=reward, tools=[add], environment=lambda: Game())
    assert sorted(seen) == sorted(line["reward"] for line in read_jsonl("run/samples.jsonl"))

    def agent(base_url, api_key, answer, **_):
        import openai

        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        seen.append(client.chat.completions.create(model="any", messages=chat("Hi")))
        return answer

    treadle.train(own, data=PROMPTS, agent=agent, overwrite=True)
    assert len(seen) == 16


def test_a_callback_sees_each_step_and_may_end_the_run_or_fail(cli):
    seen, given = [], {"data": CHATS[:4], "eval_data": CHATS[4:]}
    stop = lambda metrics: numpy.float32(metrics["step"]) == 2  # noqa: E731
    model = treadle.train(recipe(steps=5), **given, callbacks=[seen.append, len, stop])
    logged = read_jsonl("run/metrics.jsonl")
    assert [line["loss"] for line in seen] == [line["loss"] for line in logged]
    assert (len(seen), "eval_loss" in logged[-1], (model / "model.safetensors").exists()) == (
        2,
        True,
        True,
    )
    with pytest.raises(ZeroDivisionError):
        treadle.train(recipe(steps=5), **given, callbacks=lambda _: 1 / 0)
    assert Path("run/checkpoints/step-000003").exists()
    treadle.train(recipe(steps=5), **given)
    treadle.train(recipe(steps=5, output="whole"), **given)
    assert outcome("run")[2] == outcome("whole")[2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"data": datasets.DatasetDict(train=datasets.Dataset.from_list(CHATS))},
            r"data\['train'\]",
        ),
        ({"data": iter(CHATS)}, "data=.* should be a path"),
        ({"data": []}, "data has no rows"),
        ({"data": ["text"]}, "data, row 1: a row is"),
        ({"eval_data": 3}, "eval_data=3"),
        ({"rewards": [3]}, "rewards has 3"),
        ({"rewards": evens}, "grpo.reward does not apply"),
        ({"tools": [None]}, "tools has None"),
        ({"environment": object()}, "environment has"),
        ({"callbacks": [dict]}, "callbacks has"),
        ({"overwrite": "no"}, "overwrite="),
        ({"recipe": 3}, "recipe=3"),
        ({"recipe": recipe() | {"learning_rate": 1}}, "optimizer.lr"),
    ],
)
def test_a_wrong_argument_is_named(cli, arguments, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(**({"recipe": recipe(), "data": CHATS} | arguments))
    assert not Path("run").exists()


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(20))
def test_sources_keep_to_their_weights_and_none_repeats_a_row_early(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 30) for _ in range(rng.randint(2, 5))]
    weights = [rng.choice([1, 2, 0.3, 7]) for _ in sizes]
    mixture = Mixture(sizes, weights)
    rows = Order(mixture, lambda _: 1, 3 * mixture.length, seed=seed).batch(0)[0]
    assert {*rows[: mixture.length - 1]} < {*rows[: mixture.length]} == {*range(sum(sizes))}
    for start, size, weight in zip(mixture.starts, sizes, weights, strict=False):
        for end in rng.choices(range(len(rows)), k=5):
            counts = Counter(row for row in rows[:end] if start <= row < start + size)
            assert abs(counts.total() - end * weight / sum(weights)) <= len(sizes) / 2
            assert max(counts.values(), default=0) <= -(-counts.total() // size)


def test_sources_of_different_forms_mix_and_resume_exactly(cli):
    Path("table.csv").write_text("Q,answer\n" + "".join(f"t{n},{n}\n" for n in range(3)))
    sources = [{"path": PROMPTS, "weight": 3}, {"path": "table.csv", "columns": {"prompt": "Q"}}]

    def train(output, steps, sources=sources):
        own = recipe("grpo", output, steps=steps, batch_size=4) | {"data": {"path": sources}}
        treadle.train(own, rewards=evens)

    train("whole", 4)
    train("run", 1)
    train("run", 4)
    assert outcome("run") == outcome("whole")
    from_table = Counter(
        s["step"] for s in read_jsonl("run/samples.jsonl") if s["prompt"][0] == "t"
    )
    assert from_table == dict.fromkeys((1, 2, 3, 4), 4)
    with pytest.raises(treadle.InputError, match="different data set"):
        train("run", 5, [sources[0] | {"weight": 2}, sources[1]])


def test_sources_without_weights_are_laid_end_to_end_for_every_command(cli):
    write_jsonl("more.jsonl", CHATS)
    recipe = sft_recipe(data={"path": ["train.jsonl", {"path": "more.jsonl"}], "eval_split": 4})
    assert "more.jsonl, line" in cli.ok("train", recipe, "--dry-run").out
    assert "16 rows" in cli.ok("plan", recipe, "cluster.gpu=h100").out
    cli.ok("train", recipe, "train.epochs=1")
    assert len(read_jsonl("run/metrics.jsonl")) == 3
    cli.ok("eval", "run/recipe.yaml")
    assert "data.path should be" in cli.refused("train", recipe, "data.path=[{path: a, weight: 0}]")


def test_a_callback_that_could_not_be_called_is_refused_at_the_start(cli):
    async def waits(_):
        return True

    for callback in (waits, lambda: None, lambda _, __: None):
        with pytest.raises(treadle.InputError, match="callbacks has"):
            treadle.train(recipe(), data=CHATS, callbacks=callback)


def test_a_rewards_digest_counts_its_settings_and_not_its_state():
    class Near:
        def __init__(self, target, calls=0):
            self.target, self.calls = target, calls

        def __call__(self):
            self.calls += 1
            return self.target

    assert code_digest(Near(1)) == code_digest(Near(1, calls=5)) != code_digest(Near(3))
    assert code_digest(Near(1).__call__) != code_digest(Near(3).__call__)
    assert code_digest(lambda *, target=1: target) != code_digest(lambda *, target=3: target)
