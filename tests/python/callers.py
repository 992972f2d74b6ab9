"""A tiny model that has learned to call a tool, and a server of it."""

import itertools
import random
import re
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from samples import LLAMA, sft_recipe
from treadle.cli import main

TEMPLATE = (
    "{% if tools %}<|system|>{% for t in tools %}{{ t.function.name }}{% endfor %}<|end|>"
    "{% endif %}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>;{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}


def chats():
    """Up to two calls with any digit, and then any digit as the answer."""
    rng = random.Random(0)
    for number in range(400):
        messages = [{"role": "user", "content": f"q{number % 10}"}]
        for _ in range(rng.choice([1, 1, 2])):
            function = {"name": "add", "arguments": {"a": rng.randrange(10)}}
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
            )
            messages.append({"role": "tool", "content": str(rng.randrange(10))})
        answer = {"role": "assistant", "content": str(rng.randrange(10))}
        yield {"messages": [*messages, answer], "tools": [TOOL]}


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("caller")):
        Path("chat.jinja").write_text(TEMPLATE)
        recipe = sft_recipe(
            list(chats()),
            model={"config": LLAMA | {"hidden_size": 64, "num_hidden_layers": 2}},
            data={"chat_template": "chat.jinja"},
            train={"steps": 300, "batch_size": 8, "save_every": 0},
            optimizer={"lr": 5e-3, "schedule": "cosine"},
        )
        assert main(["train", recipe]) == 0
        return Path("run/model").absolute()


@contextmanager
def serving(model, *arguments):
    """The address, and the process."""
    command = [sys.executable, "-m", "treadle", "serve", model, "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines, said = itertools.tee(process.stderr)
            found = next(filter(None, (re.search(r"http://\S+", line) for line in lines)), None)
            assert found, "".join(said)
            yield found[0], process
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
