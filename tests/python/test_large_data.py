"""Data too large to tokenise at the start. Most tests lower the size at which that begins."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest
from samples import GPT2, LLAMA, chat, grpo_recipe, outcome, read_jsonl, sft_recipe, write_jsonl
from treadle import Examples, InputError, Source
from treadle.data import dataset, probes, sets
from treadle.data.rows import Rows

# Every fifth prompt is too long for a limit of 8.
ROWS = [
    {"prompt": "p" * (1 + n % 3 if n % 5 else 9), "completion": "c" * (1 + n % 4)}
    for n in range(40)
]


@pytest.fixture
def as_large(monkeypatch, cli):
    def lower():
        for name, value in [("SMALL_ROWS", 4), ("_SAMPLE_ROWS", 4), ("_LEAST_SAMPLE", 4)]:
            monkeypatch.setattr(dataset, name, value)
        monkeypatch.setattr(probes, "_LARGEST", 1)

    return lower


@pytest.mark.parametrize(
    "write",
    [
        lambda **train: sft_recipe(ROWS, data={"max_length": 8}, **train),
        lambda **train: sft_recipe(ROWS, data={"pack_length": 8, "max_length": 8}, **train),
        lambda **train: grpo_recipe(ROWS, data={"max_length": 8}, **train),
    ],
    ids=["sft", "packed", "grpo"],
)
def test_a_run_on_large_data_is_the_run_that_checked_every_row_first(cli, as_large, write):
    recipe = write(train={"steps": None, "epochs": 1, "batch_size": 8})
    command = ("train", recipe, "data.eval_path=train.jsonl")
    assert "8 of 40 rows were dropped" in cli.ok(*command, "output=checked").err
    as_large()
    assert "8 of the 40 rows read were dropped" in cli.ok(*command).err
    assert outcome("run") == outcome("checked")
    assert read_jsonl("run/metrics.jsonl")[-1]["epoch"] == 1


def test_a_decaying_schedule_over_estimated_steps_resumes_exactly(cli, as_large):
    as_large()
    train = {"steps": None, "epochs": 1.5, "save_every": 3, "save_total_limit": None}
    sft_recipe(ROWS, data={"pack_length": 8}, train=train, optimizer={"schedule": "cosine"})
    cli.ok("train", "recipe.yaml")
    whole = outcome("run")
    for later in sorted(Path("run/checkpoints").iterdir())[1:]:
        later.rename(later.name)
    assert "step-000003" in cli.ok("train", "recipe.yaml").err
    assert outcome("run") == whole


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"text": "abc"}, "{", "not valid JSON"),
        ({"text": "abc"}, {"txt": "a"}, "a row needs"),
        ({"text": "abc"}, {"text": 1}, "should be a string"),
        ({"text": "abc"}, {"text": "a" * 20}, "limit of 16 positions"),
        ({"messages": chat("aa", "bb")}, {"messages": chat("a", 1)}, "message 2"),
        ({"input_ids": [1, 2, 3, 4]}, {"input_ids": [1, 261]}, "the id 261"),
        ({"input_ids": [1, 2, 3, 4]}, {"input_ids": [1, -1]}, "the id -1"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [1, 2], "labels": [1]}, "1 labels"),
    ],
)
def test_one_broken_row_of_large_data_is_refused_by_number_at_the_start(
    as_large, good, bad, message
):
    as_large()
    lines = [json.dumps(good)] * 500
    lines[321] = bad if isinstance(bad, str) else json.dumps(bad)
    Path("a.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"a.jsonl, line 322: .*{message}"):
        Examples("a.jsonl", Source(config=GPT2))


def test_a_fault_that_only_a_rows_text_shows_saves_the_run_and_a_key_resumes_it(cli, as_large):
    as_large()
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('no') if m.content == 'x' }}"
        "{{ m.content }}<|end|>{% endfor %}"
    )
    rows = [{"messages": chat("x" if n == 21 else "qq", "a")} for n in range(40)]
    data, train = {"chat_template": "t.jinja", "shuffle": False}, {"steps": None, "epochs": 1}
    message = cli.refused("train", sft_recipe(rows, data=data, train=train))
    assert "line 22: the chat template failed: no. data.skip_bad_rows=true" in message
    assert "saved at step 5" in message
    assert "line 22" in cli.refused("train", "recipe.yaml", "--dry-run", "--all-rows")
    skipping = ("train", "recipe.yaml", "data.skip_bad_rows=true")
    assert re.search("1 of the .* skipped as bad rows.*line 22", cli.ok(*skipping).err)
    cli.ok(*skipping, "output=whole")
    assert outcome("run") == outcome("whole")
    assert "line 22" in cli.refused("score", "run", "train.jsonl", "--out", "out.jsonl")


def test_the_start_tokenises_about_a_thousand_rows_however_many_there_are(cli, monkeypatch):
    calls, encode = [], sets.encode_example
    monkeypatch.setattr(sets, "encode_example", lambda *args: calls.append(1) or encode(*args))
    cli.ok("train", sft_recipe([{"input_ids": [1, n % 9]} for n in range(12_000)]))
    assert 1000 <= len(calls) < 1100


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "utf-16", "json", "csv", "parquet"])
def test_no_format_is_held_in_memory(cli, kind):
    rows = [{"text": f"{n:1000}"} for n in range(4000)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"a.{kind}")
    else:
        Path(f"a.{kind}").write_bytes(
            {
                "jsonl": text.encode,
                "jsonl.gz": lambda: gzip.compress(text.encode(), 1, mtime=0),
                "utf-16": lambda: text.encode("utf-16"),
                "json": json.dumps(rows).encode,
                "csv": "\n".join(["text", *(row["text"] for row in rows)]).encode,
            }[kind]()
        )
    arrow = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        read = Rows(f"a.{kind}")
        assert read[3999].columns == rows[3999]
        held = tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - arrow
    finally:
        tracemalloc.stop()
    assert held < len(text) / 3


def test_the_fingerprint_follows_rows_and_tokens_but_not_how_or_when_they_are_read(cli):
    def fingerprint(path, template="{{ messages | map(attribute='content') | join }}", **options):
        Path("t.jinja").write_text(template)
        return Examples(path, Source(config=LLAMA, chat_template="t.jinja"), **options).fingerprint

    rows = [{"messages": chat("q", f"a{n}")} for n in range(9)]
    first = fingerprint(write_jsonl("a.jsonl", rows))
    saved = Path("a.jsonl").read_text().replace("\n", "\r\n\r\n").encode("utf-16")
    Path("b.jsonl.gz").write_bytes(gzip.compress(saved, mtime=0))
    assert fingerprint("b.jsonl.gz") == fingerprint("a.jsonl", max_length=2) == first
    assert fingerprint(write_jsonl("c.jsonl", [*rows[:7], rows[8], rows[7]])) != first
    dated = "{{ strftime_now('%f') }}{{ messages | map(attribute='content') | join }}"
    assert fingerprint("a.jsonl", dated) == fingerprint("a.jsonl", dated) != first
