import csv
import gzip
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, write_jsonl
from treadle import InputError
from treadle.data import json_files, parquet, records, tables
from treadle.data.records import MAX_DEPTH, MAX_ROW_BYTES
from treadle.data.rows import Rows

ROWS = [{"prompt": 'a, "b"\u2028c', "completion": "é\nd"}, {"prompt": "007", "completion": " x "}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"a, ""b""\u2028c","é\nd"\n007, x \n'
pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cli")]


def read(path):
    return [row.columns for row in Rows(path)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL.rstrip().encode()),
        ("a.jsonl", ("\n \n" + JSONL).replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace("}", ', "messages": null}').encode()),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.encode("utf-16-le")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.jsonl", JSONL.replace("\n", "\r").encode()),
        ("a.jsonl", json.dumps(ROWS).encode()),
        ("a.json", JSONL.encode()),
        ("a.csv", 'prompt, completion\n"a, ""b""\u2028c", "é\nd"\n007, " x "\n'.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-8-sig")),
        ("a.CSV", CSV.replace("prompt,completion", " Prompt ,COMPLETION").encode("utf-16")),
        ("a.csv", ("Report,\n\n" + CSV + ",\n\n").encode()),
        ("a.csv", 'prompt;completion;\n"a, ""b""\u2028c";"é\nd";\n007; x ;\n'.encode()),
        ("a.csv", ("sep=,\n" + CSV).encode()),
        ("a.csv", ("\ufeff" + CSV.replace("007", "\ufeffprompt,completion\n007")).encode()),
        ("a.csv", ("Conversations,\n,\n" + CSV).encode()),
        ("a.csv", ("Text\n" + CSV).encode()),
        ("a.csv", ("Prompt, completion pairs\n" + CSV).encode()),
        ("a.csv", ('"Export, user, 2024",\nBy me,\n' + CSV).encode()),
        ("a.csv.gz", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("a.txt", CSV.encode("utf-32")),
        ("a.jsonl", JSONL.replace("{", "\ufeff{").encode() + b"\x1a"),
        ("a.jsonl", JSONL.replace("}", ', "answer": NaN}').encode()),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        ("a.tsv", 'prompt\tcompletion\n"a, ""b""\u2028c"\t"é\nd"\n007\t x \n'.encode()),
    ],
)
def test_files_as_saved_give_the_clean_rows(name, data):
    Path(name).write_bytes(data)
    assert read(name) == ROWS


def test_parquet_gives_the_rows_of_its_jsonl_copy():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    rows = [{"messages": chat("a", "b")}, {"messages": [call]}, {"text": "c"}]
    table = pyarrow.Table.from_pylist([{"messages": None, "text": None} | row for row in rows])
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet") == read(write_jsonl("a.jsonl", rows)) == rows


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


TEXTS = st.text('a é😀"\\\n\t\0\x1f\x7f\u2028', max_size=4)
LEAVES = [
    (pyarrow.string(), TEXTS),
    (pyarrow.large_string(), TEXTS),
    (pyarrow.dictionary(pyarrow.int32(), pyarrow.string()), TEXTS),
    (pyarrow.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pyarrow.bool_(), st.booleans()),
    (pyarrow.float64(), st.floats()),
    (pyarrow.date32(), st.dates()),
    (pyarrow.null(), st.none()),
]


def containing(inner):
    """Each pair is an Arrow type and a strategy for its values."""

    def as_list(make, pair):
        return make(pair[0]), st.lists(st.none() | pair[1], max_size=3)

    def as_struct(fields):
        values = st.fixed_dictionaries({name: st.none() | s for name, (_, s) in fields.items()})
        return pyarrow.struct({name: kind for name, (kind, _) in fields.items()}), values

    lists = st.builds(as_list, st.sampled_from([pyarrow.list_, pyarrow.large_list]), inner)
    return lists | st.dictionaries(st.sampled_from('ab"é'), inner, min_size=1).map(as_struct)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.recursive(st.sampled_from(LEAVES), containing, max_leaves=6), st.data())
def test_parquet_of_any_schema_has_the_digest_of_what_python_writes(column, data):
    values = data.draw(st.lists(st.none() | column[1], min_size=1, max_size=7))
    table = pyarrow.table({"x": pyarrow.array(values, column[0])})
    rows = map(without_nulls, table.to_pylist())
    text = "\n".join(json.dumps(row, ensure_ascii=False, default=str) for row in rows)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(parquet, "_BATCH_ROWS", 3):
        pyarrow.parquet.write_table(table, f"{folder}/a.parquet")
        Path(folder, "a.jsonl").write_text(text)
        assert Rows(f"{folder}/a.parquet").digest() == Rows(f"{folder}/a.jsonl").digest()


def test_csv_cells_hold_lists_as_json():
    Path("a.csv").write_text('input_ids,answer\n"[1, 2]",[3]\n')
    assert read("a.csv") == [{"input_ids": [1, 2], "answer": "[3]"}]


def test_a_glob_joins_its_files_in_order_of_name():
    folder = Path("data [v2]")
    folder.mkdir()
    for name, rows in [("2", ROWS[1:]), ("1", ROWS[:1]), ("15", [])]:
        write_jsonl(folder / f"{name}.jsonl", rows)
    assert read(folder / "*.jsonl") == ROWS
    assert Rows(folder / "*.jsonl")[1].where == f"{folder}/2.jsonl, line 1"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n' * 3 + b'{"text": \n', "a.jsonl, line 7: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n[1]', "line 2: a row is a JSON object"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1: a value is too deep"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b'[{"text": "a"}\n{}]', "line 2: not valid JSON"),
        ("a.csv", b'text\n"a\nb"\nc,d\n', "line 4: 2 cells under 1 columns"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "'text' appears twice"),
        ("a.csv", b"Quiz,\nquestion,reply\na,b\n", "line 2: .*found 'question,reply'"),
        ("a.csv", b"Quiz,\nq,a\nA form?,text\na,b\n", "line 2: .*found 'q,a'"),
        ("a.csv", b",,\n,,\n", "line 1: expected a header"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "damaged gzip"),
        ("a.csv", b"text\na\n\xe9\n", "line 3: not UTF-8.*CSV UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "damaged text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half a surrogate pair"),
        ("a.json", b'[{"text": "a"},\n {"text" 1}]', r"line 2: .*delimiter \(column 10\)"),
        ("a.json", b'[{"text": "a"},\n', "line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"}, 1]', "line 1, row 2: a row is a JSON object"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "not by gzip"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_by_line(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(name)


@pytest.mark.parametrize("task", ["reverse", "add"])
def test_a_generated_task_holds_its_test_rows_out(task):
    def prompts(split):
        return {row["prompt"][-1]["content"] for row in read(f"task:{task}/{split}")}

    assert prompts("sloppy") == prompts("train")
    assert len(prompts("test")) >= 32
    assert not prompts("test") & prompts("train")


def sums(figures, last):
    lines = [f"q{n};{figure};x" for n, figure in enumerate(figures.split())]
    Path("a.csv").write_text("\n".join(["prompt;answer;kind", *lines, last, ";;"]))
    return [row["prompt"] for row in read("a.csv")]


@pytest.mark.parametrize(
    ("figures", "total"),
    [
        ("7 42", "Total;49;"),
        ("$1,000 n/a $49.5", "Grand total:;$1,049.50;"),
        ("1.000 -0,5", "\nSumme;999,5;"),
        ("1 " * 9000, "Sum;9000;"),
    ],
    ids=lambda value: value[:20],
)
def test_a_last_row_that_adds_up_the_others_is_skipped_and_named(figures, total, capsys):
    assert sums(figures, total) == [f"q{n}" for n in range(len(figures.split()))]
    assert "is skipped: it is the total of the rows above" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("figures", "last"),
    [
        ("7 9", "Sum;15;"),
        ("", "Total;42;"),
        ("15", "Sum;15;"),
        ("0 15", "Sum;15;"),
        ("7 8", "Sum;15;3"),
        ("7 8", "TOTAL:;;"),
        ("7 8", "Subtotal;15;\nq;1;x"),
        ("7 8", "\nExported on Monday;;\nBy me;;"),
    ],
)
def test_any_other_row_like_a_total_or_a_note_is_kept_and_named(figures, last, capsys):
    own = [line.partition(";")[0] for line in last.strip().split("\n")]
    assert sums(figures, last)[len(figures.split()) :] == own
    assert f"is kept, though '{own[0]}" in capsys.readouterr().err


def test_rows_that_only_resemble_a_total_or_a_header_are_data():
    Path("a.csv").write_text("text,kind\nuser,text\nGesamtschule,1\nTotally,2\n")
    Path("b.csv").write_text('text\n"a, user, b"\n')
    found = [row["text"] for row in read("?.csv")]
    assert found == ["user", "Gesamtschule", "Totally", "a, user, b"]


def test_a_line_above_the_header_that_looks_like_data_is_named(capsys):
    Path("a.csv").write_text("Report,\nMade,2024\nprompt,completion\na,b\n")
    read("a.csv")
    notes = capsys.readouterr().err
    assert "line 2 is skipped: it is above the header, line 3" in notes
    assert "line 1" not in notes


def test_a_row_with_only_its_first_cell_is_data(capsys):
    Path("a.csv").write_text("prompt,answer\n\na,\nb,1\n\nc,\nd,2\ne,\n")
    Path("b.csv").write_text("prompt\na\n\nsum\n\nb\n")
    assert [row["prompt"] for row in read("?.csv")] == [*"abcde", "a", "sum", "b"]
    assert not capsys.readouterr().err


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.text("a é😀\"';,\\[]{}\t\r\n\u2028\x85", min_size=1), min_size=1, max_size=5),
    st.integers(1, 20),
)
def test_any_text_comes_back_from_what_python_writes(texts, chunk):
    rows = [{"id": "x", "text": text, "n": "x"} for text in texts]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(json_files, "_CHUNK", chunk),
        mock.patch.object(records, "BLOCK_BYTES", chunk),
        mock.patch.object(tables, "BLOCK_BYTES", chunk),
    ):
        with Path(folder, "a.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
        Path(folder, "b.json").write_text(json.dumps(rows, indent=chunk % 3 or None))
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
        Path(folder, "c.jsonl").write_text("\r\n".join(lines))
        assert read(f"{folder}/*") == rows * 3


def test_a_pipe_is_read_like_a_file():
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(gzip.compress(CSV.encode(), mtime=0))
    with os.fdopen(reading):
        assert read(f"/dev/fd/{reading}") == ROWS


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{}\n{"text": "'), ("a.json", '[{},\n{"text": "'), ("a.csv", 'text\n"')],
)
def test_a_row_past_the_size_limit_is_refused_by_line(name, start):
    block = "a" * 1023 + ("\n" if name == "a.csv" else "a")
    Path(name).write_text(start + block * (MAX_ROW_BYTES // 1024 + 1))
    with pytest.raises(InputError, match="line 2: a row is larger than the limit of 16 MiB"):
        read(name)


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nesting_is_read_up_to_its_limit_and_refused_past_it(form):
    def nested(depth):
        Path("a.json").write_text(form.format('{"a":' * depth + "1" + "}" * depth))
        return read("a.json")

    assert nested(MAX_DEPTH)
    for depth in (MAX_DEPTH + 2, 100_000):
        with pytest.raises(InputError, match=f"line 1: .* {MAX_DEPTH} levels"):
            nested(depth)


def test_a_file_that_is_edited_after_it_was_opened_is_not_misread():
    rows = Rows(write_jsonl("a.jsonl", ROWS))
    write_jsonl("a.jsonl", [*ROWS, {"text": "appended"}])
    assert rows[1].columns == ROWS[1]
    write_jsonl("a.jsonl", ROWS[::-1])
    with pytest.raises(InputError, match="line 2: the file has changed"):
        rows[1]


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("wb"))  # noqa: SIM115
    Path("a.csv").write_text(CSV)
    with pytest.raises(InputError, match="No space left on device; set TMPDIR"):
        read("a.csv")
