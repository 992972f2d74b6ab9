"""SFT through the command line, and the run folder that it leaves."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import (
    GPT2,
    LLAMA,
    chat,
    contents,
    model_folder,
    read_jsonl,
    sft_recipe,
    token_rows,
    write_jsonl,
)
from treadle.checkpoint.folder import locked

pytestmark = pytest.mark.quick


def column(name, run="run"):
    return [line.get(name) for line in read_jsonl(f"{run}/metrics.jsonl")]


def test_a_run_matches_a_torch_loop_with_the_same_settings(cli):
    rows, settings = token_rows(8), {"betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.5}
    optimizer = settings | {"max_grad_norm": 0.3, "schedule": "linear", "warmup_steps": 1}
    recipe = sft_recipe(
        rows,
        model={"path": model_folder("base")},
        data={"shuffle": False, "eval_path": "train.jsonl"},
        train={"steps": 4, "micro_batch_tokens": 10, "eval_every": 3},
        optimizer=optimizer,
    )
    assert cli.ok("train", recipe).out == f"{Path.cwd()}/run/model\n"

    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    adam = torch.optim.AdamW(model.parameters(), lr=1e-2, **settings)
    schedule = transformers.get_linear_schedule_with_warmup(adam, 1, 4)

    def loss_of(batch):
        ids = [torch.tensor([row["input_ids"]]) for row in batch]
        total = sum(model(x, labels=x).loss * (x.numel() - 1) for x in ids)
        return total / sum(x.numel() - 1 for x in ids)

    lines, tokens = read_jsonl("run/metrics.jsonl"), 0
    for line, batch in zip(lines, [rows[:4], rows[4:]] * 2, strict=True):
        adam.zero_grad()
        (loss := loss_of(batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        tokens += sum(len(row["input_ids"]) for row in batch)
        assert [line[key] for key in ("loss", "grad_norm", "learning_rate", "num_tokens")] == (
            pytest.approx([loss.item(), norm.item(), schedule.get_last_lr()[0], tokens], rel=1e-4)
        )
        adam.step()
        schedule.step()
    assert [line["step"] for line in lines if "eval_loss" in line] == [3, 4]
    assert lines[-1]["eval_loss"] == pytest.approx(loss_of(rows).item(), rel=1e-4)
    trained = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_an_overfitted_model_stops_here_and_in_transformers_with_the_template_in_use(cli):
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ 'a:' if add_generation_prompt }}"
    )
    rows = [{"messages": chat("hi", "yes")}, {"prompt": "2+2=", "completion": "four"}]
    cli.ok("train", sft_recipe(rows, data={"chat_template": "t.jinja"}, train={"steps": 60}))
    write_jsonl("prompts.jsonl", [{"prompt": chat("hi")}, {"prompt": "2+2="}])
    cli.ok("generate", "run", "prompts.jsonl", "--out", "out.jsonl", "--temperature", 0)
    found = [(line["completion"], line["finish_reason"]) for line in read_jsonl("out.jsonl")]
    assert found == [("yes", "stop"), ("four", "stop")]

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(
        chat("hi"), add_generation_prompt=True, return_tensors="pt"
    )
    generated = model.generate(prompt["input_ids"], max_new_tokens=20)
    assert tokenizer.decode(generated[0]) == "u:hi<|end|>a:yes<|end|>"


def test_epochs_take_every_row_that_many_times_packed_or_not(cli):
    tokens = sum(len(row["input_ids"]) for row in token_rows())
    cli.ok("train", sft_recipe(), "train.epochs=3")
    assert (column("step")[-1], column("num_tokens")[-1], column("epoch")[-1]) == (8, 3 * tokens, 3)
    cli.ok("train", "recipe.yaml", "train.epochs=3", "data.pack_length=12", "output=packed")
    assert column("num_tokens", "packed")[-1] == 3 * tokens
    assert all(4 * 6 < count <= 4 * 12 for count in column("step_tokens", "packed")[:-1])


def test_a_step_without_targets_is_reported_and_changes_no_weight(cli):
    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 3], "labels": [-100] * 3}]
    recipe = sft_recipe(rows, data={"shuffle": False}, train={"batch_size": 1, "save_every": 1})
    assert "step 2: an update was skipped" in cli.ok("train", recipe).err
    assert column("skipped") == [None, "no_targets"]
    cli.ok("export", "run", "--step", 1, "--out", "first")
    assert (
        Path("first/model.safetensors").read_bytes() == contents("run/model")["model.safetensors"]
    )


def test_steps_that_are_not_finite_are_logged_as_valid_json_and_fail_the_run(cli):
    weights = load_file(f"{model_folder('base')}/model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, "base/model.safetensors")
    assert "not finite" in cli.refused("train", sft_recipe(model={"path": "base"}))
    assert not Path("run/model").exists()
    assert (column("skipped"), column("loss")) == (["non_finite"] * 2, [None] * 2)


def test_config_overrides_reach_the_model_and_its_export(cli):
    config = transformers.LlamaConfig(**LLAMA, vocab_size=40)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    changes = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    cli.ok("train", sft_recipe(model={"path": "base", "config": changes}))
    rope = transformers.AutoConfig.from_pretrained("run/model").rope_parameters
    assert (rope["rope_theta"], rope["rope_type"]) == (50.0, "yarn")


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"factor": 2}, LLAMA3 | {"factor": 2}),
        ({"rope_type": "llama3", "factor": 2}, LLAMA3 | {"factor": 2}),
        ({"rope_type": "linear", "factor": 2}, {"rope_type": "linear", "factor": 2}),
    ],
)
def test_an_override_within_a_mapping_keeps_its_other_keys(cli, older, change, expected):
    theta = {"rope_theta": 500.0}
    rope = theta | {"rope_scaling": LLAMA3} if older else {"rope_parameters": LLAMA3 | theta}
    base = model_folder("base", LLAMA | {"vocab_size": 40} | rope)
    cli.ok("train", sft_recipe(model={"path": base, "config": {"rope_parameters": change}}))
    assert transformers.AutoConfig.from_pretrained("run/model").rope_parameters == expected | theta


def test_rows_that_are_held_out_are_not_trained_on(cli):
    Path("data").mkdir()
    rows = [{"input_ids": [1] * length} for length in (2, 4, 8, 16, 32)]
    write_jsonl("data/train.jsonl", rows[:4])
    write_jsonl("data/test.jsonl", rows[3:])
    recipe = sft_recipe(data={"path": "data/*.jsonl", "eval_path": "data/test.jsonl"})
    assert "1 of 4 rows were left out" in cli.ok("train", recipe, "train.epochs=1").err
    assert column("num_tokens")[-1] == 2 + 4 + 8
    Path("test.csv").write_text('id,input_ids\n7,"[1,1]"\n')
    cli.ok("train", recipe, "train.epochs=1", "data.eval_path=test.csv", "output=other")
    assert read_jsonl("other/metrics.jsonl")[-1]["num_tokens"] == 4 + 8 + 2 * 16 + 32


def test_random_weights_need_only_a_config(cli):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(LLAMA | {"vocab_size": 40}))
    assert "no safetensors" in cli.refused("train", sft_recipe(model={"path": "base"}))
    cli.ok("train", "recipe.yaml", "model.init=random")
    assert column("loss")[0] == pytest.approx(math.log(40), abs=0.2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=missing.jsonl", "missing.jsonl: no such file"),
        ("data.eval_path=bad.jsonl", "bad.jsonl, line 1"),
        ("data.chat_template=missing.jinja", "missing.jinja"),
        ("model.path=./missing", "no such model folder"),
        ("model.path=.", "no config.json"),
        ("model.config.model_type=mamba", "mamba"),
        ("model.config.rms_norm_esp=0.1", "did you mean rms_norm_eps?"),
        ("model.config.vocab_size=20", "outside the model's vocabulary of 20"),
        (f"model.config={GPT2 | {'n_positions': 4}}", "limit of 4 positions"),
        ("train.batch_size=2000000000", "past the limit of 1,048,576"),
        ("data.pack_length=2000000000", "past the limit of 268,435,456 tokens"),
        ("output=train.jsonl", "output"),
        ("output=train.jsonl/run", "cannot write output"),
        ("output=.", "not a run's folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, override, message):
    write_jsonl("bad.jsonl", [{"txt": "a"}])
    recipe, before = sft_recipe(), contents(".")
    assert message in cli.refused("train", recipe, override)
    assert contents(".") == before


def test_a_second_writer_is_refused_even_if_the_lock_file_is_deleted(cli):
    with locked(Path("run")):
        assert "in use by another run" in cli.refused("train", sft_recipe())
        Path("run/treadle.lock").unlink()
        assert "in use by another run" in cli.refused("train", sft_recipe())
    cli.ok("train", "recipe.yaml")
