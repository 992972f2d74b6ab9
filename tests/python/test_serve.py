"""`treadle serve` through the official client, and `treadle chat`."""

import asyncio
import io
import json
import urllib.error
import urllib.request

import aiohttp
import openai
import pytest
import torch
import transformers
from callers import TOOL, serving
from processes import status

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's own /v1/completions.

QUESTION = [{"role": "user", "content": "q1"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def server(caller):
    with serving(caller, "data.max_length=4000", "grpo.cache_gib=0.001") as started:
        yield started


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server[0], api_key="none", max_retries=0) as client:
        yield client


def test_greedy_tokens_and_log_probs_are_those_of_transformers(caller, client):
    assert [model.id for model in client.models.list()] == [str(caller)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(caller)
    prompt = tokenizer.apply_chat_template(QUESTION, tools=[TOOL], add_generation_prompt=True)[
        "input_ids"
    ]
    options = {"tools": [TOOL], "temperature": 0, "logprobs": True, "top_logprobs": 3}
    reply = client.chat.completions.create(model="", messages=QUESTION, extra_body=IDS, **options)
    (choice,) = reply.choices
    assert (reply.prompt_token_ids, choice.finish_reason) == (prompt, "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments).keys() == {"a"}
    peer = transformers.AutoModelForCausalLM.from_pretrained(caller)
    top = (
        peer(torch.tensor([prompt + choice.token_ids]))
        .logits[0, len(prompt) - 1 : -1]
        .log_softmax(-1)
        .topk(3)
    )
    assert choice.token_ids == top.indices[:, 0].tolist()
    ours = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(ours), top.values, atol=1e-3, rtol=0)
    text = client.completions.create(
        model="", prompt=prompt, temperature=0, max_tokens=9, logprobs=1
    ).choices[0]
    assert (text.text, text.finish_reason) == (tokenizer.decode(choice.token_ids[:9]), "length")
    assert text.logprobs.token_logprobs == [token.logprob for token in choice.logprobs.content[:9]]


@pytest.mark.parametrize(
    "options", [{"tools": [TOOL]}, {"temperature": 3.0}, {"stop": ["name", "call>{x"]}]
)
def test_a_stream_adds_up_to_the_whole_answer(client, options):
    for seed in range(8):
        asked = {
            "model": "",
            "messages": QUESTION,
            "seed": seed,
            "max_tokens": 80,
            "n": 2,
            **options,
        }
        whole = client.chat.completions.create(**asked)
        chunks = list(
            client.chat.completions.create(
                **asked, stream=True, stream_options={"include_usage": True}
            )
        )
        assert chunks[-1].usage == whole.usage
        for choice in whole.choices:
            own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
            assert "".join(c.delta.content or "" for c in own) == (choice.message.content or "")
            calls = [call.function.arguments for c in own for call in c.delta.tool_calls or []]
            assert calls == [call.function.arguments for call in choice.message.tool_calls or []]
            assert own[-1].finish_reason == choice.finish_reason
            assert "stop" not in options or "name" not in choice.message.content


def test_64_clients_at_once_get_what_each_gets_alone(server, client):
    def asked(number):
        rules = {"temperature": number % 4, "top_p": 1 - number % 3 / 10}
        more = IDS | {"top_k": number % 5 * 10, "min_p": number % 2 / 20}
        prompt = "shared " * (number % 7 * 3) + f"<|user|>q{number}"
        return {
            "model": "",
            "prompt": prompt,
            "seed": number,
            "max_tokens": 20 + number,
            "logprobs": 0,
            "extra_body": more,
            **rules,
        }

    async def together():
        async with openai.AsyncOpenAI(base_url=server[0], api_key="none") as own:
            return await asyncio.gather(*(own.completions.create(**asked(n)) for n in range(64)))

    alone = [client.completions.create(**asked(number)).choices for number in range(64)]
    assert [reply.choices for reply in asyncio.run(together())] == alone


def test_min_p_keeps_the_tokens_that_transformers_keeps(caller, client):
    asked = {"model": "", "prompt": [5, 6], "max_tokens": 1, "n": 128, "temperature": 3.0}
    replies = (
        client.completions.create(**asked, seed=s, extra_body=IDS | {"min_p": 0.6})
        for s in range(4)
    )
    logits = transformers.AutoModelForCausalLM.from_pretrained(caller)(
        torch.tensor([[5, 6]])
    ).logits[:, -1]
    kept = transformers.MinPLogitsWarper(0.6)(None, logits / 3)[0].isfinite().nonzero().flatten()
    assert {c.token_ids[0] for reply in replies for c in reply.choices} == set(kept.tolist())


def post(address, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(address, data, {"Content-Type": "application/json"} | headers)
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def test_memory_is_flat_over_10000_requests_and_clients_that_leave(server, client):
    address, process = server

    async def ask(numbers):
        async with aiohttp.ClientSession() as session:

            async def one(number):
                # As ids, since the tokenizer's own cache grows to 10,000 words.
                body = {"prompt": list(f"{number} {'x' * 30}".encode()), "max_tokens": 3}
                async with session.post(f"{address}/completions", json=body) as response:
                    assert (await response.json())["usage"]["completion_tokens"]

            await asyncio.gather(*map(one, numbers))

    asyncio.run(ask(range(1000)))
    before = int(status(process.pid, "VmRSS"))
    asyncio.run(ask(range(1000, 11000)))
    assert int(status(process.pid, "VmRSS")) - before < 8 << 10
    for _ in range(40):  # They would fill the queue.
        with client.completions.create(
            model="", prompt="x", n=128, max_tokens=9999, stream=True
        ) as stream:
            next(stream)


@pytest.mark.parametrize(
    ("route", "body", "code", "message"),
    [
        ("completions", b"{", 400, "not valid JSON"),
        ("completions", b"[" * 100000, 400, "not valid JSON"),
        ("completions", b" " * (5 << 20), 413, "size"),
        ("completions", {"prompt": ""}, 400, "is empty"),
        ("completions", {"prompt": [1, 10**30]}, 400, "outside the model's vocabulary"),
        ("completions", {"prompt": "x" * 100000}, 400, "context of 4,000 tokens"),
        ("completions", {"prompt": ["x"] * 40, "n": 128}, 429, "waiting"),
        ("completions", {"prompt": "x", "top_p": 0}, 400, "top_p"),
        ("completions", {"prompt": "x", "presence_penalty": 1}, 400, "presence_penalty: is not"),
        ("chat/completions", {"messages": []}, 400, "list of messages"),
        ("chat/completions", {"messages": [{"content": 1}]}, 400, "needs a role"),
        ("chat/completions", {"messages": QUESTION, "tool_choice": "required"}, 400, "tool_choice"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_and_the_server_goes_on(server, route, body, code, message):
    found, said = post(f"{server[0]}/{route}", body)
    assert (found, message in said) == (code, True), said
    assert post(f"{server[0]}/completions", {"prompt": "x", "temperature": 1e-300})[0] == 200


def test_without_a_key_it_answers_only_programs_on_this_machine(cli, caller, server):
    assert "TREADLE_API_KEY" in cli.refused("serve", caller, "--host=0.0.0.0")
    address, body = f"{server[0]}/completions", {"prompt": "x"}
    assert post(address, body, Host="page.test")[0] == 403
    assert post(address, body, **{"Content-Type": "text/plain"})[0] == 415


def test_several_ranks_and_a_key(caller, server):
    body = {"prompt": ["<|user|>q1", "y", "z"], "seed": 1, **IDS}
    with serving(caller, "--api-key=k", "parallel.dp=2", "parallel.pp=2") as (address, _):
        address, key = f"{address}/completions", {"Authorization": "Bearer k"}
        assert post(address, body, Authorization="Bearer é")[0] == post(address, body)[0] == 401
        assert post(address, {"prompt": [999]}, **key)[0] == 400
        assert (
            post(address, body, **key)[1]["choices"]
            == post(f"{server[0]}/completions", body)[1]["choices"]
        )


def test_chat_keeps_the_conversation_until_it_is_reset(cli, caller, client, monkeypatch):
    def answer(messages):
        reply = client.chat.completions.create(
            model="", messages=messages, seed=3, max_tokens=12, temperature=0.7
        )
        return {"role": "assistant", "content": reply.choices[0].message.content}

    monkeypatch.setattr("sys.stdin", io.StringIO("q1\nq1\n/reset\nq1\n"))
    first = answer(QUESTION)
    expected = [first, answer([*QUESTION, first, *QUESTION]), first]
    assert cli.ok("chat", caller, "--seed=3", "--max-tokens=12").out.splitlines() == [
        m["content"] for m in expected
    ]
