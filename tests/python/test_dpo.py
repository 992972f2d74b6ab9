"""task: dpo, judged by TRL's trainer."""

import json
import math
import random
import shutil
from pathlib import Path

import peft
import pytest
import trl
from samples import LLAMA, chat, model_folder, outcome, read_jsonl, sft_recipe, write_jsonl
from treadle import InputError, Source
from treadle.data.rows import Rows
from treadle.data.sets import Pairs
from trl_runs import LR, SETTINGS, assert_same_steps, logs_of

pytestmark = pytest.mark.usefixtures("cli")

MODEL = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
METRICS = ("loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins")
METRICS += ("logps/chosen", "logps/rejected")
# It writes a line break after each turn's end, as ChatML does.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
FORMS = {
    "text": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "implicit text": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"},
    "chat": lambda q, a, b: {
        "prompt": chat(q),
        "chosen": chat(q, a)[1:],
        "rejected": chat(q, b)[1:],
    },
    "implicit chat": lambda q, a, b: {
        "chosen": chat("s", "t", q, a),
        "rejected": chat("s", "t", q, b),
    },
}


def pairs(form="text", count=12):
    rng = random.Random(0)

    def words():
        return "".join(rng.choices("abc", k=rng.randint(2, 9)))

    return [FORMS[form](words(), words(), words() + "d") for _ in range(count)]


def dpo_recipe(rows=None, **sections):
    model_folder("base", MODEL)
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    given = {"model": {"path": "./base"}, "data": {"shuffle": False}, "train": {"steps": 3}}
    return sft_recipe(rows or pairs(), task="dpo", optimizer={"lr": LR}, **given | sections)


def by_trl(rows, settings, **more):
    config = trl.DPOConfig(**SETTINGS, **settings, train_sampling_strategy="sequential")
    return logs_of(trl.DPOTrainer, config, rows, **more)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        *((form, {}) for form in FORMS),
        *(("text", {"loss_type": [kind]}) for kind in ("sigmoid_norm", "ipo", "hinge", "apo_zero")),
        ("text", {"loss_type": ["robust"], "label_smoothing": 0.2, "beta": 0.5}),
        ("text", {"loss_type": ["sft"]}),
        (
            "chat",
            {"loss_type": ["sigmoid", "sft", "hinge"], "loss_weights": [1, 0.3, 2], "beta": 2},
        ),
    ],
    ids=str,
)
def test_three_steps_are_those_of_trl(cli, form, settings):
    cli.ok("train", dpo_recipe(pairs(form), dpo=settings), "train.micro_batch_tokens=40")
    expected = by_trl(pairs(form), settings)
    assert_same_steps("run", expected, METRICS)
    lines = read_jsonl("run/metrics.jsonl")
    accuracies = [[line["rewards/accuracies"] for line in each[1:]] for each in (lines, expected)]
    assert accuracies[0] == accuracies[1]
    assert all(line["step_computed_tokens"] < line["step_tokens"] for line in lines)
    if not settings:
        assert (lines[0]["loss"], lines[0]["rewards/margins"]) == (pytest.approx(math.log(2)), 0)


def test_an_adapter_that_training_goes_on_from_is_part_of_the_reference(cli):
    cli.ok("train", recipe := dpo_recipe(), "model.lora.rank=2", "output=first")
    assert peft.PeftConfig.from_pretrained("first/adapter").r == 2
    cli.ok("train", recipe, "model.adapter=first/adapter")
    first, second = (read_jsonl(f"{run}/metrics.jsonl")[0] for run in ("first", "run"))
    assert first["loss"] == second["loss"] == pytest.approx(math.log(2))
    assert first["logps/chosen"] != second["logps/chosen"]


@pytest.mark.parametrize("layout", ["dp=2", "tp=2", "pp=2", "cp=2"])
def test_every_layout_takes_the_same_steps(cli, layout):
    settings = {"loss_type": ["sigmoid", "ipo", "sft"], "loss_weights": [1, 0.1, 0.5]}
    data = {"shuffle": False, "eval_path": str(write_jsonl("test.jsonl", pairs("chat", 5)))}
    cli.ok("train", recipe := dpo_recipe(dpo=settings, data=data))
    cli.ok("train", recipe, f"parallel.{layout}", "train.micro_batch_tokens=30", "output=ranks")
    expected = read_jsonl("run/metrics.jsonl")
    assert_same_steps("ranks", expected, METRICS, 1e-4)
    last = read_jsonl("ranks/metrics.jsonl")[-1]
    assert last["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("stored", ["kept", "lost", "cut"])
def test_a_resumed_run_keeps_the_first_weights_as_its_reference(cli, stored):
    recipe = dpo_recipe(data={"shuffle": True}, train={"steps": 5})
    cli.ok("train", recipe, "output=whole")
    cli.ok("train", recipe, "train.steps=2")
    scores = Path("run/reference.jsonl")
    if stored != "kept":
        scores.unlink() if stored == "lost" else scores.write_bytes(scores.read_bytes()[:-9])
    cli.ok("train", recipe, "train.steps=5")
    assert outcome("run") == outcome("whole")


def test_the_first_model_is_needed_again_only_for_new_pairs(cli):
    cli.ok("train", recipe := dpo_recipe(), "train.steps=2")
    cli.ok("train", recipe, "output=covered")
    shutil.rmtree("base")
    assert "the model that the run began with" in cli.refused("train", recipe, "train.steps=3")
    cli.ok("train", recipe, "output=covered", "train.steps=5")


@pytest.mark.quick
def test_the_dry_run_the_plan_the_evaluation_and_the_report_know_pairs(cli):
    write_jsonl("test.jsonl", pairs()[:4])
    recipe = dpo_recipe(data={"eval_path": "test.jsonl"}, train={"eval_on_start": True})
    shown = cli.ok("train", recipe, "--dry-run").out
    assert all(part in shown for part in ("line 5, chosen", "line 5, rejected", "of 4 pairs"))
    plan = json.loads(cli.ok("plan", recipe, "cluster.gpu=h100", "--json").out)
    cli.ok("train", recipe)
    first, last = read_jsonl("run/metrics.jsonl")
    assert plan["tokens_per_step"] == pytest.approx(
        (first["step_tokens"] + last["step_tokens"]) / 2, rel=0.15
    )
    assert first["initial_eval_loss"] == pytest.approx(math.log(2))
    assert last["eval_rewards/margins"] != 0
    assert "Preference accuracy" in Path("run/report.html").read_text()


def read(row, **options):
    rows = Rows(write_jsonl("rows.jsonl", [row]), columns=options.pop("columns", None))
    source = Source(config=LLAMA)
    ((chosen, rejected),) = Pairs(
        rows, source, options.get("max_length"), check_all=True, any_length=False
    )
    return [(list(each.ids), list(each.labels)) for each in (chosen, rejected)]


def turn(text, role="gpt"):
    return {"from": role, "value": text}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"chosen": chat("q", "a"), "rejected": chat("q", "b")}, {}),
        (
            {
                "prompt": "q",
                "messages": chat("q", "a"),
                "chosen": chat("q", "a"),
                "rejected": chat("q", "b"),
            },
            {},
        ),
        ({"conversations": [turn("q", "human")], "chosen": turn("a"), "rejected": turn("b")}, {}),
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, {}),
        ({"prompt": chat("q"), "chosen": "a", "rejected": "b"}, {}),
        ({"chosen": json.dumps(chat("q", "a")), "rejected": json.dumps(chat("q", "b"))}, {}),
        ({"messages": chat("q", "a"), "rejected_response": "b"}, {}),
        ({"messages": chat("q", "a"), "rejected_messages": chat("q", "b")}, {}),
        ({"messages": chat("q", "a"), "chosen": "a", "rejected": "b"}, {}),
        ({"Q": "q", "Good": "a", "Bad": "b"}, {"user": "Q", "chosen": "Good", "rejected": "Bad"}),
    ],
)
def test_a_pair_is_the_same_in_every_dialect(row, columns):
    assert read(row, columns=columns) == read(FORMS["chat"]("q", "a", "b"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, "needs chosen and rejected; this one has prompt, chosen"),
        ({"prompt": "q", "chosen": "a", "rejected": " "}, "the cell rejected is empty"),
        ({"prompt": "q", "chosen": "a", "rejected": chat("q", "b")}, "both be text"),
        ({"question": "q", "chosen": "The a", "rejected": "The b"}, "data.columns.user=question"),
        ({"Aufgabe": "q", "chosen": "The a", "rejected": "The b"}, "data.columns.user=Aufgabe"),
        ({"prompt": None, "chosen": "The a", "rejected": "The b"}, "the cell prompt is empty"),
        ({"messages": chat("q", "a"), "chosen": "c", "rejected": "b"}, "chosen would be lost"),
        ({"id": "7", "chosen": "aa", "rejected": "bb"}, "begin alike"),
        ({"chosen": chat("q", "a"), "rejected": chat("r", "b")}, "the same question"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "system": "s"}, "system would be lost"),
    ],
)
def test_a_row_that_is_no_pair_is_refused_by_line(row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{message}"):
        read(row)


def test_a_pair_that_is_cut_before_an_answer_is_dropped():
    row = FORMS["text"]("quest", "a", "bbb")
    assert [len(ids) for ids, _ in read(row, max_length=8)] == [7, 8]
    with pytest.raises(InputError, match="no target lies within 5 tokens"):
        read(row, max_length=5)
    with pytest.raises(InputError, match="are the same within 8 tokens"):
        read(FORMS["text"]("quest", "it is a", "it is b"), max_length=8)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dpo.loss_type=kto", "should be 'sigmoid'"),
        ("dpo.loss_weights=[1,2]", "2 values for the 1 types"),
        ("dpo.label_smoothing=0.1", "needs robust"),
        ("grpo.beta=0.1", "does not apply to task dpo"),
        ("data.pack_length=64", "does not apply to task dpo"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(cli, override, message):
    assert message in cli.refused("train", dpo_recipe(), override)
