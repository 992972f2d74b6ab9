"""Time and peak memory of a one-step run of a tiny model, by format and number of rows.

    python benchmarks/data/start.py [FORMAT ...]

The peer is a pass of json.loads over the JSONL copy, the least that checking every line can cost.
"""

import csv
import gzip
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = ("jsonl", "jsonl.gz", "utf16.jsonl", "json", "csv", "parquet")
COUNTS = (10_000, 1_000_000)
RECIPE = {
    "task": "sft",
    "output": "run",
    "model": {"config": {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2}},
    "train": {"steps": 1},
}
# A child's rusage starts from its parent's peak, so the run reports its own.
RUN = """
import re, sys, time, torch
began = time.process_time()
import treadle.cli
assert treadle.cli.main(sys.argv[1:]) == 0
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time() - began, peak)
"""


def chats(count):
    for n in range(count):
        question = {"role": "user", "content": f"What do you get if you add {n} and {n % 97}?"}
        answer = {"role": "assistant", "content": f"The sum of the two is {n + n % 97}."}
        yield {"messages": [question, answer]}


def write(path, count):
    rows, kind = chats(count), path.name.partition(".")[2]
    if kind == "parquet":
        import pyarrow.parquet

        blocks = iter(lambda: list(itertools.islice(rows, 10_000)), [])
        table = pyarrow.concat_tables(map(pyarrow.Table.from_pylist, blocks))
        return pyarrow.parquet.write_table(table, path)
    encoding = "utf-16" if kind.startswith("utf16") else "utf-8"
    with (gzip.open if kind.endswith("gz") else open)(path, "wt", encoding=encoding) as file:
        if kind == "csv":
            csv.writer(file).writerow(["user", "assistant"])
            csv.writer(file).writerows([m["content"] for m in row["messages"]] for row in rows)
        elif kind == "json":
            file.writelines(f"{',' if n else '['}{json.dumps(row)}\n" for n, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(kind, count):
    with tempfile.TemporaryDirectory() as folder:
        write(data := Path(folder, f"rows.{kind}"), count)
        Path(folder, "recipe.yaml").write_text(json.dumps(RECIPE))
        command = [sys.executable, "-c", RUN, "train", "recipe.yaml", f"data.path={data}"]
        began = time.monotonic()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        wall, (cpu, peak) = time.monotonic() - began, map(float, done.stdout.split()[-2:])
        line = f"{wall:5.1f} s, {cpu:5.1f} s of CPU after importing torch, {peak / 1024:4.0f} MiB"
        if kind == "jsonl":
            began = time.process_time()
            with data.open() as lines:
                assert all(map(json.loads, lines))
            line += f"  (json.loads alone: {time.process_time() - began:.2f} s of CPU)"
        return line


if __name__ == "__main__":
    for kind, count in itertools.product(sys.argv[1:] or FORMATS, COUNTS):
        print(f"{kind:12}{count:10,} rows {measure(kind, count)}", flush=True)
