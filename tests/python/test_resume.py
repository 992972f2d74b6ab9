"""Checkpoints: resuming from them, exporting them, and surviving their damage."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import (
    LLAMA,
    chat,
    contents,
    grpo_recipe,
    model_folder,
    outcome,
    read_jsonl,
    sft_recipe,
    write_jsonl,
)
from treadle import Source
from treadle.checkpoint.checksums import write_checksums
from treadle.checkpoint.retention import CheckpointRetention

LONGER = {"train": {"steps": 6, "batch_size": 4, "save_every": 2}, "optimizer": {"warmup_steps": 4}}


def kept():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


@pytest.mark.parametrize(
    "write",
    [
        lambda: sft_recipe(**LONGER),
        lambda: sft_recipe(data={"pack_length": 9}, **LONGER),
        lambda: sft_recipe(model={"config": LLAMA, "dtype": "bfloat16"}, **LONGER),
        lambda: grpo_recipe(grpo={"beta": 0.1, "mini_batch_size": 2}, **LONGER),
    ],
    ids=["sft", "packed", "bfloat16", "grpo"],
)
def test_three_steps_and_three_more_are_bitwise_six(cli, write):
    cli.ok("train", write(), "output=whole")
    cli.ok("train", "recipe.yaml", "train.steps=3")
    assert "resuming" in cli.ok("train", "run/recipe.yaml", "train.steps=6").err
    assert outcome("run") == outcome("whole")
    assert kept() == ["step-000004", "step-000006"]


def test_a_full_disk_during_a_save_leaves_the_only_checkpoint_to_resume(cli, monkeypatch):
    def fail(self, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli.ok("train", grpo_recipe(**LONGER), "output=whole")
    cli.ok("train", "recipe.yaml", "train.steps=2", "train.save_total_limit=1")
    with monkeypatch.context() as patch:
        patch.setattr(Source, "write_files", fail)
        assert "No space left" in cli.refused("train", "run/recipe.yaml", "train.steps=6")
    assert kept() == ["step-000002"]
    # What a kill leaves besides: half a line and half a checkpoint.
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    Path("run/checkpoints/.step-000004.1.partial").mkdir()
    cli.ok("train", "run/recipe.yaml")
    assert outcome("run") == outcome("whole")
    assert kept() == ["step-000006"]


def test_a_finished_run_is_left_as_it_is(cli):
    cli.ok("train", sft_recipe())
    before = contents("run")
    assert "already at step 2" in cli.ok("train", "recipe.yaml").err
    assert contents("run") == before


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "run_state.json", "checksums.json"]
)
@pytest.mark.parametrize("damage", ["cut", "flipped", "removed"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(cli, name, damage):
    cli.ok("train", sft_recipe(**LONGER))
    whole, file = outcome("run"), Path("run/checkpoints/step-000006", name)
    data = bytearray(file.read_bytes())
    data[data.find(b'"format_version": ') + 18 if name == "run_state.json" else -9] ^= 1
    file.write_bytes(data[:99] if damage == "cut" else data)
    if damage == "removed":
        file.unlink()
    message = cli.refused("export", "run", "--out", "out", "--step", 6)
    assert name in message or name == "checksums.json"
    assert "using step-000004 instead" in cli.ok("export", "run", "--out", "out").err
    assert "step-000006 is damaged" in cli.ok("train", "recipe.yaml").err
    assert outcome("run") == whole


def test_a_damaged_checkpoint_does_not_take_a_sound_ones_place(cli):
    cli.ok("train", sft_recipe(**LONGER))
    Path("run/checkpoints/step-000006/config.json").unlink()
    cli.ok("train", "recipe.yaml", "train.steps=7", "train.save_every=0")
    assert kept() == ["step-000004", "step-000007"]


def test_a_checkpoints_list_of_files_cannot_point_outside_its_folder(cli):
    cli.ok("train", sft_recipe())
    file = Path("run/checkpoints/step-000002/checksums.json")
    file.write_text(file.read_text().replace('"config.json"', '"../../model/config.json"'))
    assert "outside its folder" in cli.refused("export", "run", "--out", "out")


def test_a_later_format_is_refused_and_not_passed_over(cli):
    cli.ok("train", sft_recipe(**LONGER))
    state = Path("run/checkpoints/step-000006/run_state.json")
    state.write_text('{"format_version": 99}')
    state.with_name("checksums.json").unlink()
    write_checksums(state.parent)
    before = contents("run")
    assert "upgrade treadle" in cli.refused("train", "recipe.yaml", "train.steps=8")
    assert contents("run") == before


def test_a_copy_of_a_run_resumes_in_its_own_folder_even_without_its_lock_file(cli):
    cli.ok("train", sft_recipe())
    before = contents(shutil.copytree("run", "copy"))
    Path("copy/treadle.lock").unlink()
    assert "resuming" in cli.ok("train", "copy/recipe.yaml", "train.steps=3").err
    assert (contents("run"), len(read_jsonl("copy/metrics.jsonl"))) == (before, 3)


def test_what_the_user_put_beside_the_model_stays_when_the_run_goes_on(cli):
    cli.ok("train", sft_recipe())
    own = {"README.md": b"A model card", ".git/HEAD": b"main", "onnx/config.json": b"{}"}
    for name, data in (own | {"model-00001-of-00002.safetensors": b"stale"}).items():
        Path("run/model", name).parent.mkdir(exist_ok=True)
        Path("run/model", name).write_bytes(data)
    cli.ok("train", "recipe.yaml", "train.steps=4")
    cli.ok("export", "run", "--out", "out")
    assert contents("run/model") == contents("out") | own


def test_another_tools_output_is_not_taken_for_a_run(cli):
    for name in ("run.lock", "metrics.jsonl", "checkpoints/step-000002/weights.pt"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text('{"step": 1, "loss": 1}\n')
    before = contents("run")
    assert "not a run's folder" in cli.refused("train", sft_recipe())
    assert contents("run") == before


def test_an_export_does_not_replace_what_appeared_while_it_was_written(cli, monkeypatch):
    def another_writes(*_):
        Path("out").mkdir()
        Path("out/theirs").write_text("kept")

    cli.ok("train", sft_recipe())
    monkeypatch.setattr(Source, "write_files", another_writes)
    assert "not empty" in cli.refused("export", "run", "--out", "out")
    assert (contents("out"), list(Path().glob(".*"))) == ({"theirs": b"kept"}, [])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.path=other", "different model"),
        ("model.config.rms_norm_eps=0.1", "different model"),
        ("data.path=other.jsonl", "different data"),
        ("train.seed=1", "different train.seed"),
        ("data.shuffle=false", "different data.shuffle"),
        ("train.steps=1", "is at step 2"),
    ],
)
def test_resuming_as_a_different_run_is_refused_and_harms_nothing(cli, override, message):
    model_folder("other", seed=1)
    write_jsonl("other.jsonl", [{"input_ids": [1, 2]}])
    cli.ok("train", sft_recipe(model={"path": model_folder("base")}))
    before = contents("run")
    assert message in cli.refused("train", "recipe.yaml", "train.steps=4", override)
    assert contents("run") == before


def test_a_run_without_a_usable_checkpoint_is_not_started_over(cli):
    cli.ok("train", sft_recipe())
    state = Path("run/checkpoints/step-000002/run_state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "format version 99" in cli.refused("train", "recipe.yaml")
    state.unlink()
    assert "step-000002 is damaged" in cli.refused("train", "recipe.yaml")
    shutil.rmtree("run/checkpoints")
    assert "no checkpoint" in cli.refused("train", "recipe.yaml")
    assert len(read_jsonl("run/metrics.jsonl")) == 2


def test_export_gives_any_kept_step_in_any_dtype_without_the_source(cli):
    recipe = sft_recipe(model={"path": model_folder("base", LLAMA)}, **LONGER)
    cli.ok("train", recipe, "train.steps=4", "output=short")
    cli.ok("train", recipe, "model.export_dtype=float16")
    shutil.rmtree("base")
    cli.ok("export", "run", "--out", "last")
    assert contents("last") == contents("run/model")
    assert {t.dtype for t in load_file("last/model.safetensors").values()} == {torch.float16}
    cli.ok("export", "run", "--out", "fourth", "--step", 4, "--dtype", "bfloat16")
    exact = load_file("short/model/model.safetensors")
    rounded = {k: t.float() for k, t in load_file("fourth/model.safetensors").items()}
    torch.testing.assert_close(rounded, exact, atol=0, rtol=2**-7)
    assert contents("fourth").keys() == {
        *("config.json", "generation_config.json", "model.safetensors", "README.md"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    assert "it keeps steps 4, 6" in cli.refused("export", "run", "--out", "x", "--step", 2)
    assert "not an empty folder" in cli.refused("export", "run", "--out", "short")
    assert "not a run folder" in cli.refused("export", "last", "--out", "x")


def test_export_fills_an_empty_working_folder(cli, monkeypatch):
    cli.ok("train", sft_recipe())
    Path("here").mkdir()
    monkeypatch.chdir("here")
    cli.ok("export", "../run", "--out", ".")
    assert contents(".") == contents("../run/model")


@pytest.mark.parametrize("write", [sft_recipe, grpo_recipe])
@pytest.mark.parametrize(("steps", "every"), [(3, 50), (8, 1), (8, 50), (30, 0)])
def test_a_run_that_diverges_fails_and_keeps_its_model_and_checkpoint(cli, write, steps, every):
    cli.ok("train", write(train={"save_every": every, "save_total_limit": 1}))
    before = outcome("run"), contents("run/checkpoints")
    message = cli.refused("train", "recipe.yaml", f"train.steps={steps}", "optimizer.lr=1e10")
    assert "has diverged" in message
    assert "optimizer.lr" in message
    assert "already at step 2" in cli.ok("train", "recipe.yaml").err
    assert (outcome("run"), contents("run/checkpoints")) == before


def test_a_loss_that_has_grown_far_past_a_guess_is_divergence_too(cli):
    cli.ok("train", recipe := sft_recipe())
    before = contents("run/model")
    assert "has diverged" in cli.refused("train", recipe, "train.steps=12", "optimizer.lr=1")
    assert contents("run/model") == before


@pytest.mark.parametrize("name", ["optimizer.safetensors", "run_state.json", "checksums.json", "."])
def test_a_checkpoint_that_cannot_be_read_just_now_stops_the_run_and_stays(cli, monkeypatch, name):
    def failing(real):
        def read(path, *arguments, **options):
            if path.absolute() == unreadable:
                raise OSError(errno.EIO, "Input/output error")
            return real(path, *arguments, **options)

        return read

    cli.ok("train", sft_recipe(**LONGER))
    before, folder = contents("run"), Path("run/checkpoints").absolute()
    unreadable = folder if name == "." else folder / "step-000006" / name
    with monkeypatch.context() as patch:
        for method in ("open", "iterdir"):
            patch.setattr(Path, method, failing(getattr(Path, method)))
        assert "Input/output error" in cli.refused("train", "recipe.yaml", "train.steps=9")
    assert contents("run") == before


def test_a_change_to_any_one_tensor_of_the_first_model_is_noticed(cli):
    config = LLAMA | {"vocab_size": 300_000, "tie_word_embeddings": True}
    cli.ok("train", sft_recipe(model={"path": model_folder("base", config)}, train={"steps": 1}))
    tensors = load_file("base/model.safetensors")
    save_file(tensors, "base/model.safetensors", {"format": "pt", "saved": "again"})
    cli.ok("train", "recipe.yaml", "train.steps=2")
    tensors["model.embed_tokens.weight"][1000, 3] += 1
    save_file(tensors, "base/model.safetensors")
    assert "different model" in cli.refused("train", "recipe.yaml", "train.steps=3")


def test_a_template_is_told_the_day_on_which_the_run_began(cli):
    Path("t.jinja").write_text(
        "{{ strftime_now('%M%S%f') }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    )
    cli.ok("train", grpo_recipe([{"prompt": chat("a")}], data={"chat_template": "t.jinja"}))
    cli.ok("train", "recipe.yaml", "train.steps=3")
    assert len({tuple(line["prompt_ids"]) for line in read_jsonl("run/samples.jsonl")}) == 1


def test_a_checkpoint_stays_while_a_worker_loads_it(cli):
    paths = [Path(f"run/checkpoints/step-{step:06}") for step in range(4)]
    paths[0].mkdir(parents=True)
    retention = CheckpointRetention(Path("run"), paths[0], 0)

    def save(step):
        paths[step].mkdir()
        retention.add(paths[step], step, 1, None)

    with retention.lending() as lent:
        save(1), save(2)
        assert kept() == [lent.name, paths[2].name]
    save(3)
    assert kept() == [paths[3].name]
