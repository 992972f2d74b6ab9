"""Calls are read back as the families' real templates write them, and tools described as usual."""

import json
import os
import re
from dataclasses import replace
from functools import partial
from typing import Literal

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import LLAMA
from test_family_templates import TEMPLATES
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from treadle import Source
from treadle.agents.call_formats import FORMATS
from treadle.agents.chat_format import ChatFormat, _read
from treadle.data.forms import Conversation, Message
from treadle.model.tokenizer import byte_tokenizer_files
from treadle.rewards.tool_schema import tool_schema

pytestmark = pytest.mark.quick

CHATML = "<|im_end|>"
DEEPSEEK = "<\uff5cend▁of▁sentence\uff5c>"
STOPS = {
    **dict.fromkeys(
        ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink"), CHATML
    ),
    **dict.fromkeys(("lfm2_2_5_v2", "olmo3_instruct"), CHATML),
    **dict.fromkeys(("glm4moe", "glm5_1", "glm5_2"), "<|observation|>"),
    **dict.fromkeys(("deepseekv3", "deepseekv3_v5"), DEEPSEEK),
    **dict.fromkeys(("mistral_large_4", "mistral_medium_3_5"), "</s>"),
    "llama3_1": "<|eot_id|>",
    "gptoss": "<|call|>",
    "gemma4_v5": "<|tool_response>",
}
ARGUMENTS = {"text": "7", "number": -2.5, "flags": [True, False], "note": "a, b: (é) {c}"}


def find(text: str, number: float, flags: list[bool], note: str | None = None) -> str:
    """Finds a thing.

    Args:
        text: What to find,
            on two lines.
        number (float): How much.
        flags: Some.
        note: Any. (choices: ["a", "b"])

    Returns:
        The thing.
    """


def other(a: Literal["x", "y"], b: dict[str, int], c: tuple[int, str], d: int | str, e: list):
    """Another.

    Args:
        a: 1
        b: 2
        c: 3
        d: 4
        e: 5
    """


@pytest.mark.parametrize("function", [find, other])
def test_a_tools_schema_is_that_of_transformers(function):
    assert json.dumps(tool_schema(function)) == json.dumps(get_json_schema(function))


TOOLS = [tool_schema(find)]


def open_family(family, folder):
    template = (TEMPLATES / f"{family}.jinja").read_text()
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer_files()["tokenizer.json"].decode())
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^>]+>|</?tool_call>|\[/?[A-Z_]+\]", template)
    backend.add_special_tokens([STOPS[family], *sorted(set(tags))])
    backend.save(str(folder / "tokenizer.json"))
    named = {
        "eos_token": STOPS[family],
        "bos_token": "<|system|>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 330}))
    return Source(folder, init="random")


@pytest.mark.parametrize("family", STOPS)
def test_a_call_is_read_back_and_its_reply_follows_as_the_template_has_it(family, tmp_path):
    source = open_family(family, tmp_path)
    form, peer, stop = ChatFormat(source), AutoTokenizer.from_pretrained(tmp_path), STOPS[family]
    is_text = family.startswith("deepseek")
    function = {
        "name": "find",
        "arguments": json.dumps(ARGUMENTS) if is_text else ARGUMENTS,
    }
    call = {"id": "a" * 9, "type": "function", "function": function}
    reply = Message("tool", "result", extra={"name": "find", "tool_call_id": "a" * 9})
    messages = [Message("user", "Zq"), Message("assistant", calls=[call]), reply]
    tools = None if is_text else TOOLS

    def render(count):
        chat = [message.as_dict() for message in messages[:count]]
        return peer.apply_chat_template(
            chat, tools=tools, add_generation_prompt=True, tokenize=False
        )

    prompt, whole = render(1), render(3)
    common = os.path.commonprefix([peer.encode(prompt), peer.encode(whole)])  # noqa: RUF071
    text, rest = peer.decode(peer.encode(whole)[len(common) :]).split(stop, 1)
    ids = peer.encode(text + stop)
    opened = "<think>" * ("</think>" in text and "<think>" not in text)
    answer = form.read(opened + text, ids, TOOLS, is_whole=True)
    assert [c["function"] for c in answer.calls] == [{"name": "find", "arguments": ARGUMENTS}]
    assert not answer.content.strip()
    for end in range(len(ids)):
        assert form.read_start(opened + peer.decode(ids[:end]), TOOLS) == ("", "")
    chat = Conversation(
        [messages[0], replace(answer, calls=[answer.calls[0] | {"id": "a" * 9}]), reply],
        variables={"tools": tools},
    )
    assert peer.decode(form.after(chat, 1, ids, 9999)) == rest
    assert not form.read(opened + text, ids, TOOLS, is_whole=False).calls


def test_a_tag_with_a_token_of_its_own_counts_only_as_that_token(tmp_path):
    source = open_family("qwen3", tmp_path)
    text = '<tool_call>{"name": "find", "arguments": {}}</tool_call>'
    spelt, real = list(text.encode()), source.tokenizer.split(text)[0]
    answer = ChatFormat(source).read(text * 2, spelt + real, TOOLS, is_whole=True)
    assert (answer.content, len(answer.calls)) == (text, 1)


PIECES = [
    "[" * 600 + "]" * 600,
    *'{}[](),:="\n\\', "f", "1e999", "'x'", '"name"', '"arguments"', '"\\ud800"', "call:", '<|"|>',
    "<function=f>", "</function>", "<arg_key>", "</arg_value>", "[ARGS]", "<|message|>", "**", "\0",
]  # fmt: skip


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_whatever_a_model_writes_is_calls_or_text(body):
    for known in FORMATS:
        content, calls = _read(known, text := known.opener + body + known.closer, {})
        assert calls or content == text
        json.dumps(calls, allow_nan=False)


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "gptoss"])
def test_any_answer_can_be_replied_to_and_a_reply_holds_no_special_token(family, tmp_path):
    source, call = open_family(family, tmp_path), '{"name": "find", "arguments": {}}'
    text = {
        "qwen3": f"<tool_call>{call}</tool_call>" * 2,
        "llama3_1": f"[{call}, {call}]",
        "gptoss": " to=functions.find<|channel|>commentary<|message|>{}<|end|>" * 2,
    }[family]
    form, ids = ChatFormat(source), source.tokenizer.split(text + STOPS[family])[0]
    answer = form.read(text, ids, TOOLS, is_whole=True)
    assert len(answer.calls) == 1 + (family == "qwen3")

    def after(reply):
        return form.after(Conversation([answer, Message("tool", reply)]), 0, ids, 9999)

    plain, forged = after("Zq"), after(STOPS[family])
    assert [x for x in plain if x > 255] == [x for x in forged if x > 255]
    decode = partial(source.tokenizer.decode, special=True)
    assert decode(forged) == decode(plain).replace("Zq", STOPS[family])
