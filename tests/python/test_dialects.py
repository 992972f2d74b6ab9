"""Rows of every dialect and file format: what they mean is learned, or else they are refused."""

import csv
import json
import random
import sys
from pathlib import Path

import datasets
import pytest
from processes import PATIENCE, job
from samples import LLAMA, chat, model_folder, read_jsonl, sft_recipe, write_jsonl
from test_encoding import example, source_with, spell, targets
from transformers import AutoTokenizer
from treadle import Examples, InputError, Prompts, Source

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cli")]
PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
OPENER = "{{ '<|assistant|>' if add_generation_prompt }}"
ANSWER = (
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} "
    "{{ c.function.arguments | tojson(sort_keys=true) }}]{% endfor %}<|end|>"
)
FULL = (
    "{{ tools | tojson(sort_keys=true) if tools }}{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' %}" + ANSWER + "{% else %}{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}" + OPENER
)


def random_chat(rng, *, simple):
    """In OpenAI's form, with `weight`. A simple one has only text, and learns its last answer."""

    def words():
        return (
            "w"
            + "".join(rng.choices(["a", " ", "é", '"', ",", "\n", "{", "7"], k=rng.randrange(6)))
            + "z"
        )

    messages, tools = [{"role": "system", "content": words()}] * (rng.random() < 0.5), []
    for _ in range(rng.randint(1, 3)):
        messages += chat(words())
        if not simple and rng.random() < 0.5:
            names = rng.sample(["tide", "moon", "wind"], rng.randint(1, 2))
            functions = [{"name": name, "arguments": {name[0]: words()}} for name in names]
            calls = [{"type": "function", "function": function} for function in functions]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages += [{"role": "tool", "content": words()} for _ in names]
            tools += [name for name in names if name not in tools]
        messages.append({"role": "assistant", "content": words()})
        if not simple and rng.random() < 0.4:
            messages[-1]["reasoning_content"] = words()
    for message in messages[:-1]:
        if message["role"] == "assistant" and (simple or rng.random() < 0.3):
            message["weight"] = 0
    schemas = [{"name": n, "parameters": {"properties": {n[0]: {"type": "string"}}}} for n in tools]
    return {"messages": messages, "tools": [{"type": "function", "function": s} for s in schemas]}


def bare(listed):
    return [each["function"] for each in listed]


def marked(row, **mark):
    return row | {
        "messages": [
            {k: v for k, v in m.items() if k != "weight"} | (mark if "weight" in m else {})
            for m in row["messages"]
        ]
    }


def openai_text(row):
    def as_text(call):
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        }

    messages = [
        m | {"content": None, "tool_calls": list(map(as_text, m["tool_calls"]))}
        if "tool_calls" in m
        else m
        for m in row["messages"]
    ]
    return {"messages": messages, "functions": bare(row["tools"]), "parallel_tool_calls": True}


def sharegpt(row):
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}

    def turn(m):
        rest = {key: m[key] for key in ("weight", "reasoning_content") if key in m}
        if "tool_calls" in m:
            return rest | {"from": "function_call", "value": json.dumps(bare(m["tool_calls"]))}
        return rest | {"from": speakers[m["role"]], "value": m["content"]}

    return {
        "conversations": list(map(turn, row["messages"])),
        "tools": json.dumps(bare(row["tools"])),
    }


def typed_parts(row):
    def turn(m):
        parts = [("reasoning", m.get("reasoning_content")), ("text", m["content"])]
        parts += [("tool_call", json.dumps(call)) for call in bare(m.get("tool_calls", []))]
        content = [{"type": kind, "value": value} for kind, value in parts if value]
        learned = m["role"] == "assistant" and "weight" not in m
        return {"role": m["role"], "content": content, "loss_weight": float(learned)}

    return row | {"messages": list(map(turn, row["messages"]))}


def swift(row):
    messages = []
    for m in marked(row, loss=False)["messages"]:
        mark = {"loss": m["loss"]} if "loss" in m else {}
        calls = [
            mark | {"role": "tool_call", "content": json.dumps(c)}
            for c in bare(m.get("tool_calls", []))
        ]
        messages += calls or [m | {"role": m["role"].replace("tool", "tool_response")}]
    return {"messages": messages, "tools": json.dumps(row["tools"]), "rejected_response": "no"}


def bedrock(row):
    system, messages = [], []
    for m in row["messages"]:
        text = [{"text": m["content"]}] if m["content"] else []
        if m["role"] == "system":
            system = text
        elif m["role"] == "tool":
            messages.append({"role": "user", "content": [{"toolResult": {"content": text}}]})
        else:
            thought = {"reasoningContent": {"reasoningText": {"text": m.get("reasoning_content")}}}
            uses = [
                {"toolUse": {"name": c["name"], "input": c["arguments"]}}
                for c in bare(m.get("tool_calls", []))
            ]
            content = [thought] * ("reasoning_content" in m) + text + uses
            messages.append({"role": m["role"], "content": content, "weight": m.get("weight", 1)})
    specs = [
        {"toolSpec": {"name": t["name"], "inputSchema": {"json": t["parameters"]}}}
        for t in bare(row["tools"])
    ]
    return {
        "schemaVersion": "1",
        "system": system,
        "messages": messages,
        "toolConfig": {"tools": specs},
    }


def cells(row, question, answer):
    texts = [m["content"] for m in row["messages"]]
    system = {"system": texts.pop(0)} if len(texts) % 2 else {}
    history = [texts[at : at + 2] for at in range(0, len(texts) - 2, 2)]
    return system | {question: texts[-2], answer: texts[-1], "history": history}


def unmarked(row):
    return marked(row)["messages"]


DIALECTS = {
    "openai": lambda row: row,
    "openai-text": openai_text,
    "sharegpt": sharegpt,
    "llama-factory": typed_parts,
    "axolotl": lambda row: marked(row, train=False),
    "ms-swift": swift,
    "bedrock": bedrock,
    "verl": lambda row: row | {"data_source": "x", "extra_info": {"index": 1}},
}
SIMPLE_DIALECTS = {
    "trl": lambda row: {"prompt": unmarked(row)[:-1], "completion": unmarked(row)[-1:]},
    "pair": lambda row: {"chosen": unmarked(row), "rejected": chat("a", "b")},
    "kto": lambda row: {
        "prompt": unmarked(row)[:-1],
        "completion": unmarked(row)[-1:],
        "label": True,
    },
    "alpaca": lambda row: cells(row, "instruction", "output") | {"input": ""},
    "dolly": lambda row: cells(row, "instruction", "response") | {"context": "", "category": "qa"},
    "query": lambda row: cells(row, "query", "response"),
}


def saved(rows):
    """The same rows in each kind of file."""
    names = list({name: None for row in rows for name in row})
    yield write_jsonl("a.jsonl", rows)
    Path("a.json").write_text(json.dumps(rows, indent=1))
    yield "a.json"
    with Path("a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    yield "a.csv"
    full = [dict.fromkeys(names) | row for row in rows]
    for mixed in ({}, {"on_mixed_types": "use_json"}):
        table = datasets.Dataset.from_list(full, **mixed)
        table.to_json("b.jsonl"), table.to_parquet("b.parquet")
        yield from ("b.jsonl", "b.parquet")


def by_transformers(row, tokenizer):
    """The ids, and as labels what each learned answer adds to the prompt before it."""

    def ids(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=row["tools"] or None, **options)[
            "input_ids"
        ]

    messages = row["messages"]
    labels = [-100] * len(whole := ids(messages))
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            own = slice(
                len(ids(messages[:at], add_generation_prompt=True)), len(ids(messages[: at + 1]))
            )
            labels[own] = whole[own]
    return whole, labels


@pytest.mark.parametrize("dialect", [*DIALECTS, *SIMPLE_DIALECTS, "tokens"])
def test_random_chats_give_transformers_ids_and_targets_in_every_dialect_and_format(dialect):
    source, rng = source_with(FULL), random.Random(dialect)
    source.write_files(Path.cwd())
    tokenizer = AutoTokenizer.from_pretrained(Path.cwd())
    chats = [random_chat(rng, simple=dialect in SIMPLE_DIALECTS) for _ in range(12)]
    expected = [by_transformers(row, tokenizer) for row in chats]
    if dialect == "tokens":
        rows = [
            {"input_ids": ids, "assistant_masks": [int(x >= 0) for x in labels]}
            for ids, labels in expected
        ]
    else:
        rows = list(map((DIALECTS | SIMPLE_DIALECTS)[dialect], chats))
    for path in saved(rows):
        assert [(x.ids, x.labels) for x in Examples(path, source)] == expected, path
        if dialect not in ("tokens", "pair"):
            prompts = [
                tokenizer.apply_chat_template(
                    c["messages"][:-1], tools=c["tools"] or None, add_generation_prompt=True
                )
                for c in chats
            ]
            assert [x.ids for x in Prompts(path, source)] == [p["input_ids"] for p in prompts], path


QA, PAIR = chat("q", "a"), {"prompt": "q", "completion": "a"}
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
SPANS = [
    {"begin_offset": 0, "end_offset": 2, "train": False},
    {"begin_offset": 3, "end_offset": 5, "train": True},
]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (
            {"conversations": chat("1", "2", "q"), "chosen": QA[1], "rejected": chat("", "b")[1]},
            {},
            "1|2|q|[a]",
        ),
        ({"prompt": "q", "chosen": QA, "rejected": chat("q", "b"), "messages": QA}, {}, "q|[a]"),
        ({"prompt": "q", "messages": QA, "text": "Q: q A: a", "user": "ann", "id": 3}, {}, "q|[a]"),
        ({"messages": chat("q"), "response": "a"}, {}, "q|[a]"),
        ({"messages": QA, "System Prompt": "s", "images": [], "label": "good"}, {}, "s|q|[a]"),
        ({"messages": [{"role": "developer", "content": "s"}, *QA]}, {}, "s|q|[a]"),
        ({"instruction": "q", "input": "p", "response": "a"}, {}, "q\n\np|[a]"),
        (
            {"instruction": "q", "input": "p", "r": "a"},
            {"user": "instruction", "assistant": "r"},
            "q\n\np|[a]",
        ),
        (
            {"instruction": "q", "context": "p", "response": "a"},
            {"output": "response"},
            "q\n\np|[a]",
        ),
        ({"instruction": "q", "context": "p", "response": "a"}, {"context": None}, "q|[a]"),
        (
            {"instruction": "q", "output": "a", "text": "q a"},
            {"instruction": "instruction"},
            "q|[a]",
        ),
        (
            {"Subject": "s", "context": "m", "a": [{"b": 7}]},
            {"user": "{subject}: {context} {{x}}", "assistant": "a.0.b"},
            "s: m {x}|[7]",
        ),
        (
            {"q": "q", "label": "false"},
            {"user": "q", "assistant": "label", "system": "Be brief."},
            "Be brief.|q|[false]",
        ),
        ({"input": "q", "a": "a"}, {"instruction": {"text": "Do"}, "output": "a"}, "Do\n\nq|[a]"),
        (
            {"user": "q", "a": "a"},
            {"assistant": "a", "system": 'Say \\boxed{a} or {"a": 1}.'},
            'Say \\boxed{a} or {"a": 1}.|q|[a]',
        ),
        ({"prompt": chat("q", "So "), "completion": "a"}, {}, "q|So [a]"),
        (
            {"messages": [QA[0], QA[1] | {"content": "no yes", "train_detail": SPANS}]},
            {},
            "q|no [yes]",
        ),
    ],
)
def test_a_column_that_changes_what_is_learned_is_honoured(row, columns, expected):
    source = source_with()
    found = example(row, source, columns=columns)
    pairs = zip(found.ids, found.labels, strict=True)
    text = "".join(
        "|" if t == 256 else "" if t > 256 else f"[{chr(t)}]" if x >= 0 else chr(t)
        for t, x in pairs
    )
    assert text.replace("][", "") == f"{expected}|"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "q", "output": "a", "text": "q a"}, "both text and instruction"),
        ({"prompt": "q", "response": "a", "text": "c"}, "both prompt and text"),
        ({"messages": QA, "prompt": "other"}, "both messages and prompt"),
        ({"messages": QA, "conversations": chat("q", "b")}, "both messages and conversations"),
        ({"messages": QA, "chosen": "better"}, "chosen would be lost beside messages"),
        ({"messages": chat("Yes or no", "no"), "chosen": "Yes"}, "chosen would be lost"),
        ({"prompt": "q", "completion": "incorrect", "chosen": "correct"}, "chosen would be lost"),
        ({"messages": QA, "loss_mask": [0, 1]}, "loss_mask needs input_ids"),
        ({"messages": QA, "kto_tag": "no"}, "kto_tag is 'no'"),
        ({"messages": QA, "weight": "0,5"}, "only 0 or 1"),
        ({"messages": QA, "weight": 1e-5}, "only 0 or 1"),
        ({"text": "a", "images": ["a.png"]}, "it has images"),
        ({"input_ids": [1, 2], "images": ["a.png"]}, "it has images"),
        (PAIR | {"output": "b"}, "output would be lost beside completion"),
        (PAIR | {"context": "passage"}, "context would be lost beside prompt"),
        (PAIR | {"system": "rules"}, "system would be lost beside prompt"),
        (
            {"messages": [{"role": "system", "content": "1"}, *QA], "system": "2"},
            "differs from the chat's own",
        ),
        ({"messages": QA, "images": ["a.png"]}, "it has images"),
        (
            {"messages": chat([{"type": "image_url", "image_url": "a"}], "a")},
            "part of type 'image_url'",
        ),
        ({"messages": chat([{"type": "verse", "text": "a"}], "a")}, "part of type 'verse'"),
        (
            {"messages": [QA[0], QA[1] | {"role": "asistant"}]},
            "role 'asistant'.*did you mean assistant",
        ),
        ({"messages": [QA[0], QA[1] | {"weight": 0.5}]}, "weight of 0.5"),
        ({"messages": [QA[0] | {"train": True}, QA[1]]}, "is marked train"),
        ({"messages": QA, "label": 0}, "may be a class or a mark"),
        ({"messages": chat("q")}, "no completion or assistant message"),
        ({"messages": "[{'role': 'user'} {}]"}, "no commas.*to_json"),
        ({"user": "q", "assistant": "a", "history": "[['a' 'b']]"}, "no commas"),
        ({"user": "q", "assistant": " "}, "the cell assistant is empty"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}, "does not add up"),
        ({"input_ids": [1, 2, 3], "completion_mask": [0, 1]}, "completion_mask should be"),
        ({"messages": QA, "tools": [{"name": "f"}]}, "leaves out the tools"),
        ({"messages": QA, "documents": [{"text": "d"}]}, "leaves out the documents"),
        ({"messages": [QA[0], CALL]}, "leaves out the .* message 2"),
        ({"messages": [QA[0], QA[1] | {"reasoning_content": "r"}]}, "leaves out the reasoning"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused_or_on_request_skipped(row, message, capsys):
    path, source = write_jsonl("rows.jsonl", [{"text": "fine"}, row]), source_with(PLAIN)
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}.*data.skip_bad_rows"):
        Examples(path, source)
    assert len(Examples(path, source, skip_bad_rows=True)) == 1
    assert "1 of 2 rows were skipped" in capsys.readouterr().err


def test_lines_that_do_not_parse_can_be_skipped_too_and_an_empty_cell_is_named():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": \n[1]\n')
    Path("a.csv").write_text("Question,Reply\na,b\nc,\n")
    Path("b.csv").write_text("Question,Reply\na,b\nc,d,e\n")
    columns = {"user": "Question", "assistant": "Reply"}
    with pytest.raises(InputError, match=r"line 3: the cell Reply is empty.*data\.skip_bad_rows"):
        Examples("a.csv", source_with(), columns=columns)
    for path, names in (("a.jsonl", {}), ("a.csv", columns), ("b.csv", columns)):
        assert len(Examples(path, source_with(), columns=names, skip_bad_rows=True)) == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"user": "{Subjet}"},
        {"system": "Subject.rules"},
        {"user": "The main question"},
        {"system": "rules"},
    ],
)
def test_a_name_that_is_no_column_is_not_taken_for_a_fixed_text(columns):
    with pytest.raises(InputError, match="no row has a column"):
        example({"Subject": "s", "user": "q", "assistant": "a"}, source_with(), columns=columns)


def test_a_pattern_never_drops_a_column_that_it_names():
    row, source = {"Subject": "s", "Buyer's note": "n", "completion": "a"}, source_with()
    found = example(row, source, columns={"prompt": "{Subject}: {Buyer's note} {'a': 1}"})
    assert spell(found.ids).startswith("s: n {'a': 1}a")
    with pytest.raises(InputError, match="double quotes"):
        example(row, source, columns={"prompt": r"{Subject}\n{Subject}"})


def test_a_mark_holds_for_tokens_and_a_refusal_stands_for_empty_content():
    assert {*example({"input_ids": [1, 2], "weight": 0}, source_with()).labels} == {-100}
    refusal = {"role": "assistant", "content": "", "refusal": "I cannot"}
    assert "I cannot" in spell(example({"messages": [QA[0], refusal]}, source_with()).ids)


@pytest.mark.parametrize("row", [{"messages": QA}, PAIR])
@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": "false"}, {"weight": 0}])
def test_a_row_that_is_marked_as_not_to_be_learned_is_left_out(row, mark, capsys):
    assert (
        len(Examples(write_jsonl("rows.jsonl", [row | {"label": True}, row | mark]), source_with()))
        == 1
    )
    assert "1 of 2 rows were left out" in capsys.readouterr().err


def test_a_turn_that_is_marked_stays_unlearned_when_every_turn_is_learned():
    row = {"messages": [QA[0], QA[1] | {"weight": 0}, *chat("r", "b")]}
    assert targets(row, source_with(), assistant_only_loss=False) == [
        "<|user|>q<|end|><|assistant|>",
        "<|user|>r<|end|><|assistant|>b<|end|>",
    ]


@pytest.mark.parametrize(
    ("turn", "row", "message"),
    [
        ("m.content if m.role != 'system'", {"system": "a"}, "message 1, of the role system"),
        ("m.content[:9]", {"system": "A longer text."}, "part of message 1"),
    ],
)
def test_what_a_template_drops_is_refused_for_prompts_too(turn, row, message):
    source = source_with(PLAIN.replace("m.content", turn))
    path = write_jsonl("rows.jsonl", [row | {"messages": QA}])
    for kind in (Examples, Prompts):
        with pytest.raises(InputError, match=f"leaves out {message}"):
            kind(path, source)


@pytest.mark.parametrize("opened", ["", "<think>", "<think>\\n"])
@pytest.mark.parametrize(
    "answer", [{"content": "<think>r</think>a"}, {"content": "a", "reasoning": "r"}]
)
def test_the_last_reasoning_is_learned_though_the_template_drops_it(opened, answer):
    forgetful = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    source = source_with(forgetful + OPENER.replace("|>", f"|>{opened}"))
    row = {"messages": [*chat("1", "<think>x</think>2", "q"), QA[1] | answer]}
    on_lines = "\\n" in opened and "reasoning" in answer
    last = "r\n</think>\n\na" if on_lines else "r</think>a"
    assert targets(row, source) == ["2<|end|>", f"{'' if opened else '<think>'}{last}<|end|>"]
    prompt = Prompts("rows.jsonl", source)[0].ids
    assert example(row, source).ids[: len(prompt)] == prompt


def test_a_null_argument_stays_unless_a_table_has_padded_the_row():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1, "k": None}}]}
    tool = {"name": "f", "parameters": {"properties": {"x": {}, "k": None}}}
    source = source_with(FULL)
    assert targets({"messages": [QA[0], call]}, source) == ['[f {"k": null, "x": 1}]<|end|>']
    assert "null" not in spell(example({"messages": [QA[0], call], "tools": [tool]}, source).ids)


def test_arguments_are_never_learned_as_python_prints_them():
    source = source_with(FULL.replace("arguments | tojson(sort_keys=true)", "arguments"))
    assert targets({"messages": [QA[0], CALL]}, source) == ['[f {"x": 1}]<|end|>']


def test_a_last_call_ends_in_the_tools_token_where_no_turn_is_closed():
    Path("t.jinja").write_text(FULL.replace("<|end|>", ""))
    source = Source(config=LLAMA | {"eos_token_id": [256, 258, 260]}, chat_template="t.jinja")
    assert targets({"messages": [*QA, QA[0], CALL]}, source) == [
        "a<|user|>",
        '[f {"x": 1}]<|tool|>',
    ]


@pytest.mark.parametrize("template", [PLAIN, PLAIN.replace("m.content", "m.content | trim")])
def test_a_prompt_that_ends_with_the_assistants_words_is_continued(template):
    source, messages = source_with(template + OPENER), chat("q", "Step one: ")
    source.write_files(Path.cwd())
    theirs = AutoTokenizer.from_pretrained(Path.cwd()).apply_chat_template(
        messages, continue_final_message=True
    )
    assert (
        Prompts(write_jsonl("rows.jsonl", [{"prompt": messages}]), source)[0].ids
        == theirs["input_ids"]
    )


def test_a_prompt_takes_the_chat_over_its_copy_and_a_nested_column():
    row = {
        "prompt": "q",
        "messages": [{"role": "system", "content": "s"}, *QA],
        "r": {"truth": "4"},
    }
    (prompt,) = Prompts(
        write_jsonl("rows.jsonl", [row]), source_with(), columns={"answer": "r.truth"}
    )
    assert (prompt.content, prompt.row.columns["answer"]) == (row["messages"][:2], "4")
    with pytest.raises(InputError, match="for the model, or for rewards alone"):
        Prompts(write_jsonl("rows.jsonl", [{"user": "q", "input": "p"}]), source_with())


@pytest.mark.parametrize(
    "seams",
    [
        {"seq_lengths": [3, 4]},
        {"position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
    ],
)
def test_a_pack_trains_as_its_sequences_do_apart(cli, seams):
    ids, mask = [5, 6, 7, 8, 9, 10, 11], [0, 1, 1, 0, 0, 1, 1]
    apart = [{"input_ids": ids[:3]}, {"input_ids": ids[3:], "labels": [-100, -100, 10, 11]}]
    cli.ok(
        "train", sft_recipe(apart, train={"batch_size": 2}, data={"shuffle": False}), "output=apart"
    )
    cli.ok(
        "train",
        sft_recipe([{"input_ids": ids, "completion_mask": mask} | seams], train={"batch_size": 1}),
    )
    assert [m["loss"] for m in read_jsonl("run/metrics.jsonl")] == [
        m["loss"] for m in read_jsonl("apart/metrics.jsonl")
    ]
    packed = Examples("train.jsonl", source_with())
    assert [packed[0].ids, packed[-1].ids] == [x.ids for x in packed] == [ids[:3], ids[3:]]


@pytest.mark.parametrize("columns", [{}, {"text": "text"}])
def test_plain_text_is_a_document_a_line(columns):
    lines = ["[1] The tide, the text, the sea.", ' "Neap" tides; weak', "Text", "Spring tides"]
    Path("notes.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    found = [spell(x.ids) for x in Examples("notes.txt", source_with(), columns=columns)]
    assert found == [f"{line}<|end|>" for line in lines]


@pytest.mark.parametrize("pack", [None, 100])
def test_rows_are_whole_up_to_the_models_limit_and_refused_past_it(cli, pack):
    rows, data = [{"prompt": "p" * 2999, "completion": "c"}], {"pack_length": pack}
    model = {"config": LLAMA | {"max_position_embeddings": 3001}}
    cli.ok("train", sft_recipe(rows, model=model, data=data, train={"steps": 1, "batch_size": 1}))
    assert read_jsonl("run/metrics.jsonl")[0]["step_tokens"] == 3001
    assert len(Prompts("train.jsonl", Source("run"))[0].ids) == 2999
    shorter = (
        "train",
        "recipe.yaml",
        "--overwrite",
        "--dry-run",
        "model.config.max_position_embeddings=3000",
    )
    assert "limit of 3000 positions; set data.max_length=3000" in cli.refused(*shorter)
    cli.ok(*shorter, "model.config.rope_scaling={rope_type: linear, factor: 2}")


@pytest.mark.parametrize(
    ("override", "status"), [("data.shuffle=true", 2), ("data.max_length=9", 0)]
)
def test_a_huge_row_takes_bounded_memory(override, status):
    sft_recipe([{"text": "a " * (15 << 19)}], model={"path": model_folder("base", LLAMA)})
    code = "import processes, sys, treadle.cli; status = treadle.cli.main(sys.argv[1:])\n"
    code += "print(status, int(processes.status('self', 'VmHWM')) >> 10)"
    with job(sys.executable, "-c", code, "train", "recipe.yaml", "--dry-run", override) as process:
        out, err = process.communicate(timeout=PATIENCE)
    found, mebibytes = map(int, out.split()[-2:])
    assert (found, mebibytes < 2500) == (status, True), err
