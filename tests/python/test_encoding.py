"""Which tokens a row becomes, and which of them are targets."""

import itertools
import json
import random
from pathlib import Path

import pyarrow.parquet
import pytest
import tokenizers
from samples import GPT2, LLAMA, SMOLLM2, chat, require_hub_model, write_jsonl
from transformers import AutoTokenizer
from treadle import Examples, InputError, Prompts, Source
from treadle.model import excerpts
from treadle.model.template import ChatTemplate
from treadle.model.tokenizer import byte_tokenizer_files

# No generation tags. Reasoning is kept only after the last question, where the final turn gets a
# block even if it has none.
FORGETFUL = """
{%- set state = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set state.question = messages.index(m) %}{% endfor %}
{%- for m in messages %}
  {{- '<|' + m.role + '|>\n' }}
  {%- if m.role == 'assistant' %}
    {%- set thought, _, answer = (m.content or '').replace('<think>', '').rpartition('</think>') %}
    {%- if loop.index0 > state.question and (thought or loop.last) %}
      {{- '<think>' + thought + '</think>' }}
    {%- endif %}
    {{- answer | trim }}
    {%- for call in m.tool_calls %}{{ '<call>' + call.name + '</call>' }}{% endfor %}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|assistant|>\n' + ('<think></think>' if thinking is false else '') }}
{%- endif %}"""
SPECIALS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
END, BOS = 256, 257
pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cli")]


def source_with(template=None, **options):
    if template:
        Path("t.jinja").write_text(template)
    return Source(config=LLAMA, chat_template=template and "t.jinja", **options)


def example(row, source, **options):
    return Examples(write_jsonl("rows.jsonl", [row]), source, **options)[0]


def spell(ids):
    return "".join(chr(token) if token < 256 else SPECIALS[token - 256] for token in ids)


def targets(row, source, spell=spell, **options):
    """Each unbroken run of targets, as text."""
    runs = itertools.groupby(example(row, source, **options).labels, lambda label: label != -100)
    return [spell(list(run)) for kept, run in runs if kept]


def test_targets_are_the_assistants_turns_when_earlier_reasoning_is_dropped():
    system = {"role": "system", "content": "one"}
    row = {"messages": [system, *chat("one", "<think>a</think> one", "two", "<think>b</think>two")]}
    source = source_with(FORGETFUL)
    assert spell(example(row, source).ids) == (
        "<|system|>\none<|end|>\n<|user|>\none<|end|>\n<|assistant|>\none<|end|>\n"
        "<|user|>\ntwo<|end|>\n<|assistant|>\n<think>b</think>two<|end|>\n"
    )
    assert targets(row, source) == ["one<|end|>", "<think>b</think>two<|end|>"]


def test_tool_calls_are_targets_and_tool_results_are_not():
    call = {"role": "assistant", "content": "<think>a</think>", "tool_calls": [{"name": "f"}]}
    result, bare = {"role": "tool", "content": "42"}, call | {"content": None}
    answer = {"role": "assistant", "content": "<think>b</think>42"}
    row = {"messages": [*chat("q"), call, result, answer, *chat("r"), bare, result, answer]}
    assert targets(row, source_with(FORGETFUL)) == [
        "<call>f</call><|end|>",
        "42<|end|>",
        "<call>f</call><|end|>",
        "<think>b</think>42<|end|>",
    ]


def test_what_the_generation_prompt_supplies_is_not_a_target():
    row = {"messages": chat("q", "", "r", "b")}
    assert targets(row, source_with(FORGETFUL)) == ["<|end|>", "<think></think>b<|end|>"]
    quiet = source_with(FORGETFUL, chat_template_kwargs={"thinking": False})
    assert targets(row, quiet) == ["<|end|>", "b<|end|>"]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.role }}: {{ m.content }}{{ '\n' }}", ["a\n<|end|>", "b\n<|end|>"]),
        ("[{{ m.role }}]{{ m.content }} {{ eos_token }} ", ["a <|end|>", "b <|end|>"]),
        ("{{ eos_token }}{{ m.role }}:{{ m.content }}", ["a<|end|>", "b<|end|>"]),
        (
            "{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}>{{ m.content }}{% endgeneration %}<|end|>{% endif %}",
            [">a<|end|>", ">b<|end|>"],
        ),
    ],
)
def test_turns_are_found_under_other_shapes_of_template(turn, expected):
    source = source_with("{% for m in messages %}" + turn + "{% endfor %}")
    assert targets({"messages": chat("a", "a", "b", "b")}, source) == expected


def long_chat(turns, seed=0):
    rng, messages = random.Random(seed), chat("q")
    for n in range(turns):
        thought = f"<think>{n}</think>" * (rng.random() < 0.3)
        answer = {"role": "assistant", "content": thought + rng.choice(["a", " a\n", f"a{n}"])}
        if rng.random() < 0.7:
            messages += [answer | {"tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "a"}]
        else:
            messages += [answer, *chat(f"q{n}")]
    return {"messages": messages[:-1]}


# Like FORGETFUL, but every turn has a block, which is the model's to write only while the text
# before it is what the model saw.
BLOCKS = FORGETFUL.replace(
    "'</think>' }}\n    {%- endif", "'</think>' }}\n    {%- else %}<think></think>{%- endif"
)
NUMBERED = FORGETFUL.replace("'|>\n' }}", "'|>' ~ loop.index }}")


@pytest.mark.parametrize(
    "template", [None, FORGETFUL, BLOCKS, NUMBERED], ids=["plain", "forgets", "blocks", "numbers"]
)
def test_a_long_chat_has_the_targets_that_rendering_it_whole_for_each_turn_gives(
    monkeypatch, template
):
    source, rows = source_with(template), [long_chat(24, seed) for seed in range(2)]
    examples = Examples(write_jsonl("rows.jsonl", rows), source)
    quick = [each.labels for each in examples]
    monkeypatch.setattr(excerpts, "_FEW_ROUNDS", 24)
    assert quick == [each.labels for each in examples]


def test_the_rendering_that_a_chat_takes_grows_only_with_its_length(monkeypatch):
    def counting(template, chat, real=ChatTemplate.render, **options):
        rendered[-1] += len(chat.messages)
        return real(template, chat, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    source, rendered = source_with(FORGETFUL), []
    for turns in (50, 200):
        rendered.append(0)
        Examples(write_jsonl("rows.jsonl", [long_chat(turns)]), source)
    assert rendered[1] < 5 * rendered[0]


def test_a_published_template_gives_transformers_ids_and_the_assistants_targets():
    require_hub_model(SMOLLM2)
    theirs, messages = AutoTokenizer.from_pretrained(SMOLLM2), chat("Hi", "Hi  1", "2?", "4.")
    row, source = {"messages": messages}, Source(SMOLLM2, init="random")
    assert example(row, source).ids == theirs.apply_chat_template(messages)["input_ids"]
    assert targets(row, source, theirs.decode) == ["Hi  1<|im_end|>", "4.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "only", "expected"),
    [
        ({"text": "ab"}, True, ["ab<|end|>"]),
        ({"text": "ab<|end|>"}, True, ["ab<|end|>"]),
        ({"prompt": "a", "completion": "b"}, True, ["b<|end|>"]),
        ({"prompt": "a", "completion": "b<|end|>"}, False, ["b<|end|>"]),
        ({"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, True, ["d<|end|>"]),
        ({"prompt": chat("a"), "completion": chat("", "b", "c")[1:]}, True, ["b<|end|>"]),
        (
            {"prompt": chat("a"), "completion": chat("", "b", "c")[1:]},
            False,
            ["b<|end|><|user|>c<|end|>"],
        ),
        ({"messages": chat("a", "b")}, False, ["<|user|>a<|end|><|assistant|>b<|end|>"]),
        ({"input_ids": [97, 98, 99], "labels": [-100, -100, 100]}, True, ["d"]),
        ({"input_ids": [0, 97, 98], "attention_mask": [0, 1, 1]}, True, ["ab"]),
    ],
)
def test_each_row_format_has_its_targets_and_one_closing_token(row, only, expected):
    assert targets(row, source_with(), assistant_only_loss=only) == expected


def test_there_is_one_bos_when_template_and_tokenizer_both_add_it():
    Path("m").mkdir()
    files = byte_tokenizer_files()
    backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|system|> $A <|end|>", special_tokens=[("<|system|>", BOS), ("<|end|>", END)]
    )
    backend.save("m/tokenizer.json")
    Path("m/chat_template.jinja").write_bytes(b"{{ bos_token }}" + files["chat_template.jinja"])
    Path("m/tokenizer_config.json").write_text(
        '{"bos_token": "<|system|>", "eos_token": "<|end|>"}'
    )
    Path("m/config.json").write_text(json.dumps(LLAMA | {"vocab_size": 261}))
    source = Source("m", init="random")
    rows = [{"prompt": prompt, "completion": "b"} for prompt in ("a", "<|system|>a")]
    rows.append({"prompt": chat("a"), "completion": chat("a", "b")[1:]})
    examples = list(Examples(write_jsonl("rows.jsonl", rows), source))
    prompts = list(Prompts("rows.jsonl", source))
    assert [(x.ids[0], x.ids.count(BOS)) for x in examples + prompts] == [(BOS, 1)] * 6
    assert (examples[0].ids, prompts[0].ids) == ([BOS, 97, 98, END], [BOS, 97])


def test_overlong_rows_are_counted_and_a_cut_answer_gains_no_eos(capsys):
    pairs = [("a", "b"), ("a", "bcdefg"), ("abcde", "f"), ("abcdef", "g")]
    write_jsonl("rows.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    examples = Examples("rows.jsonl", source_with(), max_length=4)
    assert [spell(x.ids) for x in examples] == ["ab<|end|>", "abcd"]
    notes = capsys.readouterr().err
    assert "1 of 4 rows were cut" in notes
    assert "2 of 4 rows were dropped" in notes
    assert "rows.jsonl, line 3" in notes
    assert len(Prompts("rows.jsonl", source_with(), max_length=5)) == 3
    assert "1 of 4 rows were dropped" in capsys.readouterr().err
    with pytest.raises(InputError, match="no row is left"):
        Examples("rows.jsonl", source_with(), max_length=1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "this one has question"),
        ({"prompt": "a", "completion": None}, "this one has prompt"),
        ({"text": 5}, "text should be a string"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"text": "a" * 16}, "limit of 16 positions"),
        ({"messages": "hi"}, "messages should be a list"),
        ({"messages": [{"speaker": "human", "value": "a"}]}, "message 1 of messages needs a role"),
        ({"messages": chat("a", 5)}, "message 2"),
        ({"messages": chat("a", "b"), "tools": "f"}, "tools should be a list"),
        ({"prompt": "a", "completion": chat("b")}, "completion should be a string"),
        ({"input_ids": []}, "input_ids is empty"),
        ({"input_ids": [1, 2.5]}, "list of integers"),
        ({"input_ids": [1, 261]}, "the id 261, outside the model's vocabulary of 261"),
        ({"input_ids": [1, -100]}, "the id -100"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels holds the id -1"),
        ({"input_ids": [1, 2], "labels": [2]}, "1 labels for 2 input_ids"),
    ],
)
def test_a_bad_row_is_refused_by_file_and_line(row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        Examples(write_jsonl("rows.jsonl", [{"text": "a"}, row]), Source(config=GPT2))


def test_a_file_as_saved_gives_the_tokens_of_the_clean_file_and_its_parquet_copy():
    rows = [{"messages": chat("a\u2028b", "c")}, {"prompt": "d", "completion": "e"}] * 2
    padded = [dict.fromkeys(("messages", "prompt", "completion")) | row for row in rows]
    saved = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in padded)
    Path("saved.jsonl").write_bytes(saved.encode("utf-8-sig"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(padded), "a.parquet")
    clean, *others = (
        [(x.ids, x.labels) for x in Examples(path, source_with())]
        for path in (write_jsonl("clean.jsonl", rows), "saved.jsonl", "a.parquet")
    )
    assert others == [clean, clean]


SYSTEM = {"role": "system", "content": "s"}
SHARED = [{"from": "human", "value": "q\n\ni"}, {"from": "gpt", "value": "7"}]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"conversations": SHARED, "system": "s"}, {}),
        ({"Conversations": json.dumps([{"from": "system", "value": "s"}, *SHARED])}, {}),
        ({"instruction": "q", "input": "i", "output": "7", "system": "s"}, {}),
        ({"System": "s", " User": "q\n\ni", "Assistant": 7}, {}),
        (
            {"Q 1": "q\n\ni", "a": "7", "note": "s", "text": "not this"},
            {"user": "q 1", "assistant": "a", "system": "note"},
        ),
        ({"chat": chat("q\n\ni", "7"), "s": "s"}, {"messages": "chat", "system": "s"}),
        (
            {"system": "s", "user": "q\n\ni", "a": "7", "assistant": "no", "output": "no"},
            {"completion": "a"},
        ),
        (
            {"prompt": [SYSTEM, *chat("q\n\ni")], "a": 7, "completion": "no", "messages": []},
            {"assistant": "a"},
        ),
        (
            {"user": 17, "instruction": "q", "input": "i", "output": "7", "system": "s"},
            {"instruction": "instruction"},
        ),
        ({"prompt": repr([SYSTEM, *chat("q\n\ni")]), "completion": "7"}, {}),
        (
            {
                "messages": [
                    SYSTEM,
                    {"role": "User", "content": [{"type": "text", "text": "q\n\ni"}]},
                    {"role": "model", "content": "7", "tool_calls": []},
                ]
            },
            {},
        ),
    ],
)
def test_other_forms_of_a_chat_give_the_same_tokens(row, columns):
    source = source_with()
    found, clean = (
        example(given, source, columns=names)
        for given, names in [({"messages": [SYSTEM, *chat("q\n\ni", "7")]}, {}), (row, columns)]
    )
    assert (found.ids, found.labels) == (clean.ids, clean.labels)
    prompt = Prompts("rows.jsonl", source, columns=columns)[0]
    assert (prompt.ids, prompt.content) == (clean.ids[:-2], [SYSTEM, *chat("q\n\ni")])


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"user": "ann", "instruction": "q", "output": "a"}, {}, "both user and instruction"),
        (
            {"prompt": "q", "completion": "a", "s": "s"},
            {"system": "s"},
            "s would be lost beside prompt",
        ),
    ],
)
def test_a_column_that_would_be_passed_over_is_refused(row, columns, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        example(row, source_with(), columns=columns)


def test_a_mapping_finds_a_tables_header_and_a_misspelt_column():
    Path("a.csv").write_text("Sums\nQuestion;Reply\na;b\n")
    columns = {"prompt": "question", "completion": "reply"}
    assert spell(Examples("a.csv", source_with(), columns=columns)[0].ids) == "ab<|end|>"
    with pytest.raises(InputError, match="no row has a column replay; did you mean Reply"):
        Examples("a.csv", source_with(), columns=columns | {"completion": "replay"})


CALL = {"name": "f", "arguments": {"x": "é"}}
API_CALL = {"name": "f", "arguments": '{"x": "é"}'}


@pytest.mark.parametrize("arguments", ["c.arguments | tojson", "'' + c.arguments"])
@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": API_CALL}]},
        {"role": "assistant", "function_call": API_CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_a_tool_call_in_any_form_reaches_the_template_in_the_form_that_it_takes(message, arguments):
    source = source_with(
        "{% for m in messages %}<|{{ m.role }}|>{{ '' + m.content }}"
        "{% for c in m.tool_calls | map(attribute='function') %}"
        "{{ c.name }}{{ ARGUMENTS }}{% endfor %}<|end|>{% endfor %}".replace("ARGUMENTS", arguments)
    )
    row = {"messages": [*chat("q"), message, {"from": "observation", "value": "r"}]}
    assert targets(row, source, source.decode) == ['f{"x": "é"}']
    assert spell(example(row, source).ids).endswith("<|tool|>r<|end|>")


def test_a_message_of_weight_zero_is_not_learned():
    messages = chat("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert targets({"messages": messages}, source_with()) == ["d<|end|>"]
