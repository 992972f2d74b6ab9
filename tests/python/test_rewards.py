"""Reward functions, as a run calls them."""

import json
import time
from pathlib import Path

import pytest
from samples import LLAMA, chat, grpo_recipe, model_folder, outcome, read_jsonl, write_jsonl
from treadle import Completion, Group, InputError, Prompts, Rewards, Source
from treadle.base.run_files import kept_checkpoints
from treadle.rewards.built_in import BUILT_IN


def recipe_with(body, rows=None, kind="def", **grpo):
    code = f"import asyncio, re, time\n{kind} mine(completions, **kwargs):\n    {body}\n"
    grpo = {"reward": "rewards.py:mine"} | grpo
    return grpo_recipe(
        rows, code, grpo, train={"steps": 1, "batch_size": 2}, data={"shuffle": False}
    )


def logs():
    return read_jsonl("run/metrics.jsonl"), read_jsonl("run/samples.jsonl")


def test_a_function_gets_the_arguments_that_trl_gives(cli):
    code = """
import json, pathlib
from beside import ONE

async def seen(trainer_state, log_metric, log_extra, **lists):
    pathlib.Path("seen.json").write_text(json.dumps(lists | {"done": trainer_state.global_step}))
    log_metric("mine", 3), log_metric("mine", 5), log_extra("place", list(range(8)))
    lists["completions"].clear()
    return [ONE] * 8
"""
    Path("beside.py").write_text(
        "ONE = 1\nnarrow = lambda prompts, topic: (len(prompts) * (t == 'x') for t in topic)"
    )
    rows = [{"prompt": "a", "topic": "x"}, {"prompt": chat("b")}]
    settings = {"reward": ["rewards.py:seen", "beside:narrow"], "reward_weights": [2, 0.5]}
    cli.ok(
        "train", grpo_recipe(rows, code, settings, train={"batch_size": 2}, data={"shuffle": False})
    )
    metrics, samples = logs()
    texts = [sample["completion"] for sample in samples[8:]]
    assert json.loads(Path("seen.json").read_text()) == {
        "prompts": ["a"] * 4 + [chat("b")] * 4,
        "completions": texts[:4] + [[{"role": "assistant", "content": t}] for t in texts[4:]],
        "completion_ids": [sample["completion_ids"] for sample in samples[8:]],
        "topic": ["x"] * 4 + [None] * 4,
        "done": 1,
    }
    assert [(s["reward"], s["place"]) for s in samples[8:]] == [
        (6 if i < 4 else 2, i) for i in range(8)
    ]
    assert (metrics[0]["mine"], metrics[0]["rewards/narrow/mean"]) == (4, 4)


def test_equal_rewards_and_a_lone_score_give_exactly_no_advantage(cli):
    recipe = recipe_with("return [0.35] * 8 + [1.0] + [None] * 7", num_generations=8)
    cli.ok("train", recipe)
    (metrics,), samples = logs()
    assert {sample["advantage"] for sample in samples} == {0}
    assert (metrics["frac_reward_zero_std"], metrics["logprob_gap/max"]) == (1, 0)


def test_none_is_left_out_of_the_baseline_and_counted(cli):
    cli.ok("train", recipe_with("return [1, 0, None, 1] * 2", scale_rewards="none"))
    (metrics,), samples = logs()
    assert [s["advantage"] for s in samples[:4]] == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])
    assert (samples[2]["reward"], metrics["rewards/mine/skipped"]) == (None, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [0] * 5 + [float('nan')] * 3", "returned nan for sample 6 of 8"),
        ("return [float('inf')] * 8", "returned inf for sample 1 of 8"),
        ("return ['1'] * 8", "returned '1' for sample 1"),
        ("return [1] * 7", "returned 7 values; expected a list of 8"),
        ("return 1.0", "returned 1.0; expected a list"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("__import__('os').abort()", "ended its process, which was killed by SIGABRT"),
        ("return [1 / (i - 5) for i in range(len(completions))]", "line 3) on sample 6 of 8"),
        ("kwargs['log_extra']('x', [1]); return [1] * 8", "log_extra got 1 values of x"),
    ],
)
def test_a_bad_result_names_the_function_and_the_sample(cli, body, message):
    found = cli.refused("train", recipe_with(body))
    assert "reward function mine" in found
    assert message in found
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("kind", "stuck"),
    [
        ("def", "any(False for _ in iter(int, 1))"),
        ("def", "time.sleep(600)"),
        ("def", "__import__('collections').deque(__import__('itertools').count(), 0)"),
        (
            "def",
            "__import__('concurrent.futures').futures.ThreadPoolExecutor()"
            ".submit(time.sleep, 600).result()",
        ),
        ("def", "re.match('(a+)+$', 'a' * 99 + 'b')"),
        ("async def", "await asyncio.sleep(600)"),
    ],
)
def test_a_stuck_function_and_its_sample_are_named_within_the_timeout(cli, kind, stuck):
    rows = [{"prompt": "a", "hard": False}, {"prompt": "b", "hard": True}]
    body = f"return [{stuck} if hard else 0 for hard in kwargs['hard']]"
    began = time.monotonic()
    message = cli.refused("train", recipe_with(body, rows, kind, reward_timeout=0.3))
    assert time.monotonic() - began < 30
    assert "reward function mine: timed out after 0.3 s" in message
    assert f"sample 5 of 8 ({Path.cwd()}/train.jsonl, line 2)" in message


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("rewards.py:even", "did you mean evens?"),
        ("missing.py:f", "missing.py: no such file"),
        ("broken.py:f", "SyntaxError"),
        ("no_such_module:f", "No module named"),
        ("exact-match", "did you mean exact_match?"),
        ("exact_match", "missing a required argument: 'answer'"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_run_starts(cli, reward, message):
    Path("broken.py").write_text("def f(:")
    assert message in cli.refused("train", grpo_recipe(), f"grpo.reward={reward}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("exact_match", 12, [" 12\n"], ["12.", "112"]),
        ("exact_match", 12.0, ["12"], ["120"]),
        ("exact_match", ["a", None, 2], ["a", "2"], ["['a', None, 2]", "None"]),
        ("contains_answer", "Paris", ["It is paris."], ["Parisian"]),
        (
            "last_number",
            "2 x 600 #### 1200",
            ["3 then $1,200.00.", "3-1200"],
            ["1200 or 3", "-1200", ""],
        ),
        (
            "exact_match",
            "4",
            ["<think>5?</think>\n4", "\uff14", "\u0664"],
            ["<think>4", "<think>4</think>"],
        ),
        ("exact_match", True, ["true", "True"], ["1"]),
        ("contains_answer", "北京", ["答案是北京。"], ["上海", "<think>北京</think>上海"]),
        ("contains_answer", "三", ["是三个"], ["十三个"]),
        ("contains_answer", "서울", ["수도는 서울입니다"], ["부산"]),
        ("contains_answer", "กรุงเทพ", ["คือกรุงเทพครับ"], ["เชียงใหม่"]),
        ("contains_answer", "भारत", ["यह भारत है"], ["भारतीय"]),
        ("contains_answer", "Straße", ["STRASSE"], ["Straßen"]),
        ("contains_answer", "istanbul", ["İstanbul'da"], ["Ankara"]),
        ("contains_answer", "New York", ["new\nyork."], ["New Yorker"]),
        ("contains_answer", "C", ["In C."], ["C++", "C#"]),
        (
            "contains_answer",
            500,
            ["是500个", "$500.00", "**500**"],
            ["1,500", "500.5", "-500", "1/500", "A500"],
        ),
        ("contains_answer", "007", ["Agent 007."], ["7"]),
        (
            "last_number",
            "5",
            [
                "\u0665",
                "答案是\uff15。",
                "5 m^2",
                "5 cm²",
                "10/2",
                "**5**",
                "$5^\\circ$",
                "- 5",
                "x = 5.",
            ],
            [
                "\u22125",
                "-$5",
                "是-5",
                "3,5",
                "0.5",
                "1/5",
                "\\frac{1}{5}",
                "\\sqrt{5}",
                "√5",
                "2^5",
                "2⁵",
                "5\\pi",
                "1e5",
                "3:05",
                "1.2.5",
                "5½",
            ],
        ),
        (
            "last_number",
            "-0.5",
            ["\u2212\u00bd", "-\\dfrac12", "-1/2", "-5e-1", "\\frac{-1}{2}", "-0,5"],
            ["0.5", "1/0"],
        ),
        (
            "exact_match",
            42,
            [
                "[THINK]7[/THINK]42",
                "<|channel>thought\n7<channel|>42",
                "<|channel|>analysis<|message|>7<|end|>assistant<|channel|>final<|message|>42",
            ],
            ["[THINK]42"],
        ),
        ("contains_answer", 42, [], ["<|channel|>analysis<|message|>42", "[THINK]42[/THINK]7"]),
        ("last_number", "5 million", ["5", "5,000,000", "500万"], ["5 billion", "5亿"]),
        ("contains_answer", "12000", ["1万2千", "12 thousand"], ["1万", "1千万"]),
        ("last_number", 2, ["- 2"], ["\\boxed{- 2}", "x = - 2", "π/2", "x/2"]),
        ("last_number", "\\frac{3}{2}", ["1.5", "1 1/2", "1\\frac{1}{2}"], ["2", "3"]),
        (
            "last_number",
            1_200_000,
            [
                "1{,}200{,}000",
                "1 200 000",
                "12,00,000",
                "1.2 million",
                "120万",
                "1.2 \\times 10^{6}",
                "1.200.000",
            ],
            ["9" * 9999, "10^{99999999}"],
        ),
        (
            "think_format",
            None,
            ["<think>a\nb</think> c"],
            ["<think>a</think>", "a</think>b", "<think>\n</think>b"],
        ),
        (
            "valid_json",
            None,
            ['{"a": 1}', "[]", "<think>a</think>[]", '["</think>"]'],
            ["{a: 1}", "1", "[NaN]"],
        ),
    ],
)
def test_built_in_rewards(name, answer, right, wrong):
    texts = right + wrong
    columns = {} if answer is None else {"answer": [answer] * len(texts)}
    for completions in (texts, [chat("", text)[1:] for text in texts]):
        assert BUILT_IN[name](completions, **columns) == [1] * len(right) + [0] * len(wrong)


def test_an_ambiguous_number_is_not_guessed(capsys):
    assert BUILT_IN["last_number"](["5"] * 3, ["1.234,5", "1.234,5", 5]) == [None, None, 1]
    assert capsys.readouterr().err.count("'1.234,5': not one number") == 1


@pytest.mark.parametrize(
    "answer", ["\\sqrt{2}", "2x", "x + 2", "2\\pi", "\\log 2", "2:30", "2 or 3"]
)
def test_an_answer_that_is_not_one_number_is_skipped(answer):
    assert BUILT_IN["last_number"](["2"], [answer]) == [None]


@pytest.mark.parametrize(
    "answer", ["$2", "2 apples", "x = 2", "\\boxed{2}", "2%", "2\\text{ cm}", "2个"]
)
def test_an_answer_may_have_a_unit(answer):
    assert BUILT_IN["last_number"](["2"], [answer]) == [1]


@pytest.mark.parametrize("name", ["exact_match", "contains_answer", "last_number"])
def test_an_empty_answer_is_skipped_and_a_nested_one_refused(name):
    assert BUILT_IN[name](["I do not know."] * 3, [" ", [], None]) == [None] * 3
    with pytest.raises(ValueError, match="not text or a number"):
        BUILT_IN[name](["1"], [{"text": "1"}])


def test_what_a_function_logs_neither_hides_nor_poses_as_the_runs_own(cli):
    names = ["loss", "kl", "skipped", "eval_reward", "perf/x", "mine"]
    body = f"[kwargs['log_metric'](name, 7) for name in {names}]"
    columns = "[kwargs['log_extra'](name, [7] * 8) for name in ('step', 'reward', 'own')]"
    cli.ok("train", recipe_with(f"{body}; {columns}; return [1] * 8"))
    (metrics,), samples = logs()
    assert {key for key, value in metrics.items() if value == 7} == {
        *(f"logged/{name}" for name in names[:-1]),
        "mine",
    }
    logged = {key for key, value in samples[0].items() if value == 7}
    assert logged == {"logged/step", "logged/reward", "own"}


FLAKY = """
import pathlib

def evens(completion_ids, trainer_state, topic, **_):
    if pathlib.Path(f"{topic[0]}-{trainer_state.global_step}").exists():
        raise ConnectionError("the judge is down")
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.mark.parametrize("placement", ["colocated", "rollout_apart"])
def test_a_failing_reward_loses_no_finished_step(cli, placement):
    rows = [{"prompt": text, "topic": "train"} for text in "abcd"]
    write_jsonl("held.jsonl", [{"prompt": "e", "topic": "held"}])
    sections = {"train": {"steps": 4}, "data": {"eval_path": "held.jsonl"}}
    grpo_recipe(rows, FLAKY, {"placement": placement}, **sections)
    cli.ok("train", "recipe.yaml", "output=unbroken")
    for outage, name, step in (("train-2", "step 3", 2), ("held-4", "evaluation", 4)):
        Path(outage).touch()
        message = cli.refused("train", "recipe.yaml")
        assert message.startswith(f" {name}: reward function evens: raised ConnectionError")
        assert f"saved at step {step}" in message
        assert max(kept_checkpoints(Path("run"))) == len(logs()[0]) == step
        Path(outage).unlink()
    cli.ok("train", "recipe.yaml")
    assert outcome("run")[1:] == outcome("unbroken")[1:]
    assert logs()[0][-1]["eval_reward"] == read_jsonl("unbroken/metrics.jsonl")[-1]["eval_reward"]


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("raise asyncio.CancelledError", "mine: raised CancelledError"),
        ("kwargs['log_extra']('grams', [{(1, 2): 3}] * 4)", "mine: raised TypeError"),
        ("return [1e308] * 4", "mine: returned 1e+308"),
        ("open('train.jsonl', 'w').write('{}')", "train.jsonl"),
    ],
)
def test_a_fault_of_any_kind_ends_the_run_saved(cli, fault, named):
    # It strikes in step 2, at the micro-batch that the second update is for.
    count = "mine.calls = getattr(mine, 'calls', 0) + 1"
    body = f"{count}\n    if mine.calls >= 4: {fault}\n    return [0, 1, 0, 1]"
    recipe = recipe_with(body, rollout_micro_batch=1, mini_batch_size=1)
    message = cli.refused("train", recipe, "train.steps=4")
    assert named in message
    assert list(kept_checkpoints(Path("run"))) == [len(logs()[0])]


SWALLOWING = """
import time
def slow(completions, **_):
    def one():
        try:
            time.sleep(0.1)
            return 1
        except:
            return 0
    return [one() for _ in completions]
"""


@pytest.mark.parametrize("named", [True, False])
def test_a_result_from_after_the_deadline_is_not_used_and_no_sample_is_blamed(cli, named):
    Path("rewards.py").write_text(SWALLOWING)
    exec(SWALLOWING, own := {})
    source = Source(config=LLAMA)
    (prompt,) = Prompts(write_jsonl("rows.jsonl", [{"prompt": "a"}]), source)
    rewards = Rewards("rewards.py:slow" if named else own["slow"], source, timeout=0.5)
    with pytest.raises(InputError, match=r"timed out after 0\.5 s.*slow overall") as error:
        rewards.score([prompt], [Group(prompt.ids, [Completion([1])] * 8)])
    assert "sample" not in str(error.value)


STATEFUL = """
class Counter:
    calls = 0
    def __call__(self, completions):
        self.calls += 1
        return [self.calls] * len(completions)

def make(counter):
    return lambda completions: [10 * counter.calls] * len(completions)

counter = Counter()
closure = make(counter)
"""


def test_closures_and_objects_keep_their_state_between_calls(cli):
    cli.ok(
        "train",
        grpo_recipe(
            rewards=STATEFUL, grpo={"reward": ["rewards.py:counter", "rewards.py:closure"]}
        ),
    )
    assert [line["reward"] for line in logs()[0]] == [11, 22]
    exec(STATEFUL, own := {})
    source = Source(config=LLAMA)
    prompt, own["counter"].calls = Prompts("train.jsonl", source)[0], 4
    rewards = Rewards([own["counter"], own["closure"]], source)
    assert rewards.score([prompt], [Group(prompt.ids, [Completion([1])])]).values == [[5], [50]]
    assert own["counter"].calls == 5


@pytest.mark.parametrize("steps", [2, 500])
def test_a_reward_that_is_always_none_fails_the_run(cli, steps):
    recipe = recipe_with("return [None] * len(completions)")
    message = cli.refused("train", recipe, f"train.steps={steps}", "train.save_every=1")
    assert "gave None for every completion" in message
    assert len(logs()[0]) == min(steps, 20)
    assert not [*Path("run").glob("model"), *Path("run").glob("checkpoints/*")]


@pytest.mark.parametrize("opened", ["", "<think>", "<think>\n"])
def test_rewards_see_tags_that_are_special_tokens_or_that_the_prompt_opened(cli, opened):
    folder = Path(model_folder("base", LLAMA | {"vocab_size": 263}))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["additional_special_tokens"] = ["<think>", "</think>"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|assistant|>", f"<|assistant|>{opened}"))
    source, seen = Source(folder), []
    data = Prompts(
        write_jsonl("rows.jsonl", [{"prompt": chat("Use <think>"), "answer": 4}]), source
    )
    ids = source.tokenizer.split(f"{'' if opened else '<think>'}3?</think>4<|end|>")[0]
    functions = ["think_format", "exact_match", lambda completions: seen.extend(completions) or [0]]
    scores = Rewards(functions, source, columns=data.columns).score(
        data[:], [Group(data[0].ids, [Completion(ids)])]
    )
    assert scores.values[:2] == [[1], [1]]
    assert seen == [[{"role": "assistant", "content": f"{opened or '<think>'}3?</think>4"}]]
