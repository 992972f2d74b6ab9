"""Each family's real chat template, as TRL ships it, beside TRL's copy with generation tags."""

import importlib.util
import itertools
import json
from pathlib import Path

import pytest
import tokenizers
from samples import LLAMA, write_jsonl
from transformers import AutoTokenizer
from treadle import Examples, Source
from treadle.model.tokenizer import byte_tokenizer_files

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
CHATML = "<|im_end|> <|im_start|> <think> </think>"
GEMMA4 = "<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response>"
# By template: its special tokens, of which the first is the declared EOS; those that stop besides;
# and the targets of a last answer "a", without and with the reasoning "r".
FAMILIES = {
    "qwen3_5_think": (CHATML, "", "\n</think>\n\na<|im_end|>", "r\n</think>\n\na<|im_end|>"),
    "qwen3_5_nothink": (CHATML, "", "a<|im_end|>", "r\n</think>\n\na<|im_end|>"),
    "gemma3": ("<eos> <start_of_turn> <end_of_turn>", "<end_of_turn>", "a<end_of_turn>", None),
    "gemma4_v5": (
        GEMMA4,
        "<turn|> <|tool_response>",
        "a<turn|>",
        "<|channel>thought\nr\n<channel|>a<turn|>",
    ),
    "gptoss": (
        "<|return|> <|start|> <|message|> <|channel|> <|call|>",
        "<|call|>",
        "<|channel|>final<|message|>a<|return|>",
        "<|channel|>analysis<|message|>r<|end|><|start|>assistant<|channel|>final<|message|>a<|return|>",
    ),
    "mistral_medium_3_5": (
        "</s> [INST] [/INST] [THINK] [/THINK]",
        "",
        "a</s>",
        "[THINK]r[/THINK]a</s>",
    ),
    "lfm2_v2": (CHATML, "", "a<|im_end|>", "<think>r</think>a<|im_end|>"),
    "phi3_5": ("<|endoftext|>", "<|end|>", "a<|end|>", None),
    "olmo3_think": (
        "<|endoftext|> <|im_start|> <|im_end|>",
        "",
        "a<|endoftext|>",
        "r</think>a<|endoftext|>",
    ),
    "glm4moe": (
        "<|user|> <|observation|> <think> </think>",
        "",
        "\n<think></think>\na<|user|>",
        "\n<think>r</think>\na<|user|>",
    ),
}
QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
FUNCTION = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [FUNCTION]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": "a" * 9, "content": "result"}
pytestmark = pytest.mark.usefixtures("cli")


def source_for(family, suffix=""):
    specials = FAMILIES[family][0].split()
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer_files()["tokenizer.json"].decode())
    backend.add_special_tokens(specials)
    (folder := Path(family + suffix)).mkdir()
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "eos_token": specials[0],
        "bos_token": "<|system|>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text((TEMPLATES / f"{family}{suffix}.jinja").read_text())
    (folder / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 280}))
    return Source(folder, init="random")


def example(source, messages):
    return Examples(write_jsonl("rows.jsonl", [{"messages": messages}]), source)[0]


def runs(source, labels):
    groups = itertools.groupby(labels, lambda label: label != -100)
    return [source.tokenizer.decode(list(run), special=True) for kept, run in groups if kept]


def targets(source, messages):
    return runs(source, example(source, messages).labels)


@pytest.mark.parametrize("family", FAMILIES)
def test_targets_stop_tokens_and_reasoning(family):
    specials, stops, plain, reasoned = FAMILIES[family]
    source = source_for(family)
    named = [specials.split()[0], *stops.split()]
    assert source.stop_tokens == [source.tokenizer.token_id(token) for token in named]

    chat = [QUESTION, ANSWER, QUESTION, ANSWER]
    expected = AutoTokenizer.from_pretrained(family).apply_chat_template(chat)["input_ids"]
    assert example(source, chat).ids[: len(expected)] == expected
    earlier, last = targets(source, chat)
    assert last == plain
    assert earlier in (plain, "a" + plain.rpartition("a")[2])
    if reasoned:
        row = [QUESTION, ANSWER | {"reasoning_content": "r"}]
        assert targets(source, row) == [reasoned]
        # A reward sees all that the model wrote, but the token that stopped it.
        ids = [label for label in example(source, row).labels if label != -100]
        assert source.completion_text(ids) == source.tokenizer.decode(ids[:-1], special=True)


@pytest.mark.parametrize("family", ["gemma4_v5", "gptoss", "mistral_medium_3_5", "lfm2_v2"])
def test_calls_are_learned_and_results_are_not_as_under_trls_tags(family):
    chat = [QUESTION, CALL, RESULT, CALL, RESULT, ANSWER]
    tagged = source_for(family, "_training")
    theirs = AutoTokenizer.from_pretrained(tagged.folder).apply_chat_template(
        chat, return_assistant_tokens_mask=True
    )
    labels = [
        t if kept else -100
        for t, kept in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    ]
    assert targets(source_for(family), chat) == [run.rstrip() for run in runs(tagged, labels)]


@pytest.mark.parametrize("family", ["gemma4_v5", "gptoss"])
def test_reasoning_that_a_later_answer_removes_moves_no_turn(family):
    source, later = source_for(family), [RESULT, CALL, RESULT, ANSWER, QUESTION, ANSWER]
    reasoned = targets(source, [QUESTION, CALL | {"reasoning_content": "r"}, *later])
    assert reasoned == targets(source, [QUESTION, CALL, *later])
    assert len(reasoned) == 4
