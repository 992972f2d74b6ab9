"""A model's folder may come from anyone: nothing in it is run, and nothing in it runs away."""

import json
import pickle
from pathlib import Path

import pytest
from samples import GLM, LLAMA, chat, model_folder, outcome, sft_recipe, write_jsonl
from treadle import InputError
from treadle.model import sandbox
from treadle.model.template import Chat, ChatTemplate

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(x=START) %}{% for _ in range(99) %}{% set n.x = STEP %}{% endfor %}"
)


def render(text):
    return ChatTemplate({"default": text}, {}).render(Chat(chat("a")))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOPS.replace("BODY", ""), "runs for more than"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "runs for"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (LOOPS.replace("BODY", "a" * 999), "makes more than"),
        ("{% set x %}" + LOOPS.replace("BODY", "a" * 999) + "{% endset %}", "makes more than"),
        *(
            (DOUBLING.replace("START", start).replace("STEP", step), "makes more than")
            for start, step in [
                ("'a'", "n.x + n.x"),
                ("'a'", "n.x ~ n.x"),
                ("[0]", "n.x + n.x"),
                ("'a'", "'%s%s' % (n.x, n.x)"),
                ("'aa'", "n.x | replace('a', n.x)"),
                ("'aa'", "n.x.replace('a', n.x)"),
                ("'aaa'", "n.x | join(n.x)"),
                ("'aaa'", "n.x.join(n.x)"),
            ]
        ),
        (DOUBLING.replace("START", "2").replace("STEP", "n.x * n.x"), "bits"),
        ("{{ 'a' * 10**12 }}", "makes more than"),
        ("{{ 10**12 * [0] }}", "makes more than"),
        ("{{ 9**(9**99) }}", "bits"),
        ("{{ 'a' | center(1000000000000) }}", "asks center for more"),
        ("{{ 'a'.ljust(10**12) }}", "asks ljust for more"),
        ("{{ range(10**12) | list }}", "Range too big"),
        ("{{ lipsum(10**9) }}", "undefined"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nest too deeply"),
        ("{% for a in [] %}" * 30 + "{% endfor %}" * 30, "nest too deeply"),
        ("a" * 1_000_001, "longer than"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_template_that_runs_away_or_reaches_out_is_stopped(monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 100_000)
    if message.startswith("runs for"):
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match=message):
        render(template)


def test_each_rendering_has_the_whole_of_the_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 100)
    template = ChatTemplate({"default": "{{ 'a' * 60 }}"}, {})
    assert [template.render(Chat([])) for _ in range(3)] == ["a" * 60] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 2**24 + 1}, "hidden_size=16777217"),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers=1025"),
        ({"n_routed_experts": 4097}, "n_routed_experts=4097"),
        ({"hidden_size": 2**24, "intermediate_size": 2**24}, "limit of 1e+12 elements"),
        ({"hidden_size": 2**19, "intermediate_size": 2**20}, "this machine has"),
        (
            {"num_hidden_layers": 65, "indexer_types": None, "n_routed_experts": 4096},
            "limit of 262144 experts",
        ),
        ({"index_topk": -1}, "index_topk=-1"),
        ({"index_topk": 65_537}, "index_topk=65537"),
        ({"extra": json.loads("[" * 65 + "]" * 65)}, "more than 64 deep"),
    ],
)
def test_a_config_beyond_a_limit_is_refused_by_name(cli, changes, message):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(GLM | changes))
    assert message in cli.refused("train", sft_recipe(model={"path": "model", "init": "random"}))


def test_the_largest_index_topk_trains_like_any_that_covers_the_rows(cli):
    for keys in (16, 65_536):
        cli.ok("train", sft_recipe(model={"config": GLM | {"index_topk": keys}}), f"output=k{keys}")
    assert outcome("k65536")[0] == outcome("k16")[0]


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_folders_code_and_pickles_are_never_run_or_exported(cli):
    folder = Path(model_folder("model", LLAMA))
    for name, classes in [
        ("config.json", {"AutoConfig": "trap.A", "AutoModelForCausalLM": "trap.B"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["trap.C", "trap.C"]}),
    ]:
        config = json.loads((folder / name).read_text()) | {"auto_map": classes}
        (folder / name).write_text(json.dumps(config))
    (folder / "trap.py").write_text("open('sprung', 'w')")
    for name in ("pytorch_model.bin", "adapter_model.bin", "training_args.bin"):
        (folder / name).write_bytes(pickle.dumps(Trap()))
    cli.ok("train", sft_recipe([{"messages": chat("a", "b")}], model={"path": "model"}))
    assert not [*Path("run").rglob("*.py"), *Path("run").rglob("*.bin")]

    tensors = {"weight_map": {"model.norm.weight": "pytorch_model.bin"}}
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(tensors))
    score = ("score", "model", write_jsonl("rows.jsonl", [{"text": "a"}]), "--out", "out")
    assert "not a safetensors file" in cli.refused(*score)
    (folder / "other.safetensors").unlink()
    assert "never loaded" in cli.refused(*score)
    assert not Path("sprung").exists()
