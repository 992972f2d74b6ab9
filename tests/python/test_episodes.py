"""GRPO with tools, an environment and an agent."""

import html
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from killer import Attempt
from samples import grpo_recipe, outcome, read_jsonl

CODE = """
import asyncio, json, os, time
from concurrent.futures import ThreadPoolExecutor

def add(a: int) -> int:
    "Adds one."
    if a == 0:
        raise ValueError("<no>")
    return (a + 1) % 10

def evens(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]

class Game:
    def reset(self, number, **row):
        self.total = 0
        return f"q{number}"

    async def add(self, a: int):
        self.total += a
        return a

    def get_reward(self):
        return self.total

def totals(environments, completions):
    calls = [[c for m in own for c in m.get("tool_calls", [])] for own in completions]
    for game, own in zip(environments, calls):
        assert game.total <= sum(c["function"]["arguments"].get("a", 0) for c in own)
    return [game.total % 2 for game in environments]

TOOL = {"type": "function", "function": {"name": "add"}}

def run(base_url, api_key, number):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)

    def ask(messages, **options):
        reply = client.chat.completions.create(
            model="any", messages=messages, tools=[TOOL], temperature=0, **options
        )
        return reply.choices[0].message, reply.usage.completion_tokens

    start = [{"role": "user", "content": f"q{number}"}]
    first, seen = ask(start, extra_headers={"Idempotency-Key": "1"})
    assert ask(start, extra_headers={"Idempotency-Key": "1"})[0] == first
    replies = [dict(role="tool", tool_call_id=c.id, content="5") for c in first.tool_calls or []]
    onward = [*start, first, *(replies or start)]
    rewritten = [{"role": "user", "content": "q9"}]
    with ThreadPoolExecutor() as pool:
        later = list(pool.map(ask, [onward, onward, rewritten, rewritten]))
    return seen + sum(count for _, count in later)

async def library(base_url, api_key, prompt):
    import agents, openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    model = agents.OpenAIChatCompletionsModel("any", client)
    agent = agents.Agent("a", model=model, tools=[agents.function_tool(add)])
    try:
        await agents.Runner.run(agent, prompt)
    except agents.AgentsException:
        return -1
"""
KINDS = {
    "tools": {"tools": ["rewards.py:add"]},
    "environment": {"environment": "rewards.py:Game", "reward": ["rewards.py:totals"]},
    "agent": {"agent": "rewards.py:run", "reward": [], "max_completion_length": 600},
    "library": {"agent": "rewards.py:library"},
}


def recipe_for(caller, kind, code=CODE, grpo=None, **sections):
    rows = [
        {"number": n} | ({} if kind == "environment" else {"prompt": f"q{n}"}) for n in range(8)
    ]
    settings = {"max_completion_length": 200} | KINDS[kind] | (grpo or {})
    sections = {"train": {"steps": 1, "batch_size": 2}, "optimizer": {"lr": 1e-4}} | sections
    return grpo_recipe(rows, code, settings, model={"path": str(caller)}, **sections)


@pytest.mark.parametrize(
    ("kind", "loss_type"),
    [*((kind, "dapo") for kind in KINDS), ("agent", "grpo"), ("agent", "dr_grpo")],
)
def test_the_update_is_torchs_on_the_flattened_episodes(cli, caller, kind, loss_type):
    optimizer = {"lr": 1.0, "eps": 1.0, "max_grad_norm": 0}  # Under which a gradient's size shows.
    cli.ok("train", recipe_for(caller, kind, grpo={"loss_type": loss_type}, optimizer=optimizer))
    peer = transformers.AutoModelForCausalLM.from_pretrained(caller)
    lines, sums, counts = read_jsonl("run/samples.jsonl"), [], []
    for line in lines:
        ratios = []
        for path in line["treadle/paths"]:
            ids, logged = torch.tensor(path["ids"]), path["logprobs"]
            own = [at for at, logprob in enumerate(logged) if logprob is not None]
            logprobs = peer(ids[None]).logits[0].log_softmax(-1)[torch.tensor(own) - 1, ids[own]]
            assert logprobs.tolist() == pytest.approx([logged[at] for at in own], abs=1e-4)
            ratios.append((logprobs - logprobs.detach()).exp())
        sums.append(-line["advantage"] * torch.cat(ratios).sum())
        counts.append(len(torch.cat(ratios)))
        if kind == "agent":  # Its reward is the number of tokens that it was given.
            assert counts[-1] == line["reward"]
            assert len(line["treadle/paths"]) == 4
        else:
            assert len(line["treadle/paths"]) == 1
    by_type = {"dapo": [sum(counts)] * 8, "grpo": [8 * n for n in counts], "dr_grpo": [8 * 600] * 8}
    sum(total / count for total, count in zip(sums, by_type[loss_type], strict=True)).backward()
    (metrics,) = read_jsonl("run/metrics.jsonl")
    norm = torch.nn.utils.get_total_norm([p.grad for p in peer.parameters()]).item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert (norm > 0, metrics["logprob_gap/max"]) == (True, 0)
    assert (
        any(m["role"] == "tool" for line in lines for m in line["treadle/messages"])
        or kind == "agent"
    )
    torch.optim.AdamW(peer.parameters(), lr=1.0, eps=1.0, weight_decay=0).step()
    ours = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(ours.state_dict(), peer.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.quick
def test_an_episode_is_the_templates_rendering_and_only_its_answers_are_trained(cli, caller):
    cli.ok("train", recipe_for(caller, "tools", grpo={"num_generations": 16}))
    tokenizer, lines = (
        transformers.AutoTokenizer.from_pretrained(caller),
        read_jsonl("run/samples.jsonl"),
    )
    replies = [
        m["content"] for line in lines for m in line["treadle/messages"] if m["role"] == "tool"
    ]
    for line in lines:
        (path,), chat = line["treadle/paths"], line["prompt"] + line["treadle/messages"]
        given = [
            x for x, logprob in zip(path["ids"], path["logprobs"], strict=True) if logprob is None
        ]
        own = "".join(
            f";<|tool|>{m['content']}<|end|>;<|assistant|>" for m in chat if m["role"] == "tool"
        )
        assert (
            tokenizer.decode(given)
            == f"<|system|>add<|end|><|user|>{chat[0]['content']}<|end|>;<|assistant|>{own}"
        )
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert metrics["tools/call_frequency"] == len(replies) / 32 > 0.5
    assert "{'error': '<no>'}" in replies
    assert metrics["tools/failure_frequency"] == sum("error" in x for x in replies) / len(replies)
    assert 'calls add with {"a":' in html.unescape(Path("run/report.html").read_text())


def test_the_limits_cover_replies_and_rounds(cli, caller):
    recipe = recipe_for(caller, "tools", grpo={"num_generations": 8})
    cli.ok("train", recipe, "grpo.max_completion_length=65", "output=short")
    lines = read_jsonl("short/samples.jsonl")
    assert max(len(line["completion_ids"]) for line in lines) <= 65
    assert {line["treadle/messages"][-1]["role"] for line in lines} == {"assistant"}
    assert "length" in {line["finish_reason"] for line in lines}
    cli.ok("train", recipe, "grpo.max_tool_calling_iterations=1")
    assert max(len(line["treadle/messages"]) for line in read_jsonl("run/samples.jsonl")) == 3


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_placement_and_kept_activations_change_nothing(cli, caller, kind):
    recipe = recipe_for(caller, kind, grpo={"beta": 0.1}, train={"steps": 3, "batch_size": 2})

    def run(name, *overrides):
        cli.ok("train", recipe, f"output={name}", *overrides)
        paths = [
            [p["ids"] for p in x["treadle/paths"]] for x in read_jsonl(f"{name}/samples.jsonl")
        ]
        return paths, read_jsonl(f"{name}/metrics.jsonl")

    paths, metrics = run("here")
    for name, overrides in {
        "unkept": "grpo.keep_gib=0",
        "apart": "grpo.placement=disaggregated rollout.dp=2",
    }.items():
        others, figures = run(name, *overrides.split())
        assert others == paths
        assert [x["grad_norm"] for x in figures] == pytest.approx(
            [x["grad_norm"] for x in metrics], rel=1e-3
        )
    stale = run("stale", "grpo.placement=rollout_apart", "grpo.max_staleness=1")[1]
    assert [x["staleness/max"] for x in stale] == [0, 1, 1]


def test_killed_at_random_a_run_ends_with_the_unbroken_runs_weights(cli, caller):
    recipe = recipe_for(caller, "tools", train={"steps": 5, "batch_size": 2, "save_every": 1})
    cli.ok("train", recipe, "output=whole")
    rng, command = random.Random(0), [sys.executable, Path(__file__).with_name("killer.py")]
    attempts = [
        Attempt(str(Path.cwd()), ["train", recipe], rng.randint(10, 60), rng.random() / 50)
        for _ in range(5)
    ]
    lines = "".join(json.dumps(vars(attempt)) + "\n" for attempt in attempts)
    assert "-9" in subprocess.run(command, input=lines, text=True, capture_output=True).stdout
    cli.ok("train", recipe)
    assert outcome("run")[1:] == outcome("whole")[1:]


def test_a_slow_tool_holds_up_only_its_own_episode(cli, caller):
    code = f"""{CODE}
import itertools, threading
numbers, others_ended = itertools.count(), threading.Semaphore(0)

class Game(Game):
    def reset(self, number):
        self.total, self.is_slow = 0, next(numbers) == 0
        return "q1"

    def add(self, a: int):
        while self.is_slow and others_ended._value < 7:
            time.sleep(0.01)
        self.is_slow = False
        return a

    def get_reward(self):
        others_ended.release()
        return float(self.is_slow)
"""
    cli.ok("train", recipe_for(caller, "environment", code))
    assert read_jsonl("run/metrics.jsonl")[0]["rewards/Game/mean"] == 0


FROM_STEP_2 = """
import functools, openai, pathlib

def breaks(function, instead):
    def broken(*arguments, **keywords):
        is_later = any(log.read_text() for log in pathlib.Path().glob("run/metrics.jsonl"))
        return instead() if is_later else function(*arguments, **keywords)

    return functools.wraps(function)(broken)
"""
FAULTS = {
    "stuck tool": ("tools", "add", "time.sleep(99)", "the tool add: timed out after 2 s"),
    "tool in C": ("tools", "add", "9**9**9", "timed out after 2 s"),
    "exit": ("tools", "add", "os._exit(3)", "agents has ended"),
    "reset": ("environment", "Game.reset", "1 / 0", "reset raised ZeroDivisionError"),
    "reward": ("environment", "Game.get_reward", "'x'", "returned 'x'"),
    "stuck agent": ("agent", "run", "time.sleep(99)", "grpo.agent: timed out"),
    "idle agent": ("agent", "run", "1", "without a call"),
}


@pytest.mark.parametrize(
    ("fault", "placement"),
    [*((fault, "colocated") for fault in FAULTS), ("stuck tool", "rollout_apart")],
)
def test_broken_code_stops_the_run_and_the_steps_before_are_saved(cli, caller, fault, placement):
    kind, name, instead, message = FAULTS[fault]
    code = f"{CODE}{FROM_STEP_2}\n{name} = breaks({name}, lambda: {instead})"
    settings = {"reward_timeout": 2, "placement": placement}
    recipe = recipe_for(caller, kind, code, settings, train={"steps": 3, "batch_size": 2})
    result = cli.run("train", recipe)
    assert (result.status, message in result.err) == (2, True), result.err
    assert "step 2: " in result.err
    assert len(list(Path("run/checkpoints").iterdir())) == 1


def test_a_key_opens_one_episode_and_an_agent_that_runs_out_of_tokens_is_cut_off(cli, caller):
    code = f"""{CODE}
import openai, pytest
keys = []

def run(base_url, api_key):
    def ask(key):
        client = openai.OpenAI(base_url=base_url, api_key=key)
        client.chat.completions.create(model="", messages=[dict(role="user", content="q1")])

    keys.append(api_key)
    for key in ["none", *keys[: (len(keys) - 1) // 8 * 8]]:
        with pytest.raises(openai.AuthenticationError):
            ask(key)
    while True:
        ask(api_key)
"""
    settings = {"max_completion_length": 70, "reward": ["rewards.py:evens"]}
    cli.ok("train", recipe_for(caller, "agent", code, settings), "train.steps=2")
    lines = read_jsonl("run/samples.jsonl")
    assert {len(line["completion_ids"]) for line in lines} == {70}
    assert all(line["reward"] is not None for line in lines)
    cli.ok("train", "recipe.yaml", "train.steps=1", "grpo.reward=[]", "output=alone")
    assert {line["reward"] for line in read_jsonl("alone/samples.jsonl")} == {0}
    Path("rewards.py").write_text(code.replace("while True:", "if ask(api_key) or 1 / 0:"))
    result = cli.run("train", "recipe.yaml", "grpo.max_completion_length=1", "output=broken")
    assert "ZeroDivisionError" in result.err


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["tools", "environment", "agent"])
def test_the_dry_run_opens_an_episode(cli, caller, kind):
    shown = cli.ok("train", recipe_for(caller, kind), "--dry-run").out
    assert ("<|system|>add<|end|><|user|>q" in shown) == (kind != "agent")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("grpo.agent=rewards.py:run", "calls its own tools"),
        ("grpo.tools=rewards.py:ad", "grpo.tools: .*did you mean add"),
        ("grpo.environment=rewards.py:Game", "two tools have the name add"),
        ("data.chat_template=plain.jinja", "grpo.tools: .*data.chat_template"),
        ("grpo.tools=[] grpo.max_tool_calling_iterations=1", "needs grpo.tools"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(cli, caller, overrides, message):
    Path("plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert re.search(message, cli.refused("train", recipe_for(caller, "tools"), *overrides.split()))
    assert not Path("run").exists()
