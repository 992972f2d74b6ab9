"""`treadle plan`: its counts, its published runs, its search and its scripts."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from samples import GLM, LLAMA, ROOT, grpo_recipe, model_folder, read_jsonl, sft_recipe
from treadle import load_recipe
from treadle.plan import local
from treadle.recipe.loading import built_in_recipes

GIB = 2**30
GPUS = {
    **dict.fromkeys(["5.1-sft-gb200", "5.2-sft-gb200", "5.2-sft-8k-gb200"], 192),
    **dict.fromkeys(["5.2-sft-128k-gb200", "5.2-pretrain-gb200", "5.2-lora-gb200"], 192),
    **dict.fromkeys(["5.1-sft-h100", "5.2-sft-h100", "5.2-sft-2k-h100", "5.2-pretrain-h100"], 416),
    **{"5.2-sft-200k-h100": 608, "5.2-lora-h100": 208},
}
# Some billions of parameters, which take a few H100 to train.
MEDIUM = GLM | {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 32000},
    **{"num_attention_heads": 16, "num_key_value_heads": 16, "indexer_types": None},
    **{"n_routed_experts": 64, "moe_intermediate_size": 2048, "index_topk_freq": 4},
}


def plan(cli, *args):
    return json.loads(cli.ok("plan", "--json", *args).out)


def length(tokens):
    keys = ("data.max_length", "data.pack_length", "train.micro_batch_tokens")
    return [f"{key}={tokens}" for key in keys]


def medium(maker=sft_recipe, **sections):
    data = {"path": "absent.jsonl", "max_length": 4096}
    sections = {"train": {"batch_size": 32}} | sections
    return maker(model={"config": MEDIUM}, data=data, cluster={"gpu": "h100"}, **sections)


def megatron_flops(s, indexers):
    """A token's, by Megatron-Bridge's formula for GLM-5 with its prediction layer."""
    d, vocab, layers, heads, rq, rkv, k = 6144, 154880, 79, 64, 2048, 512, 2048
    dense = (s + 1) / 2
    sparse = dense if s <= k else k - k * (k - 1) / (2 * s)
    attention = rq * (d + heads * 256 + 1) + rkv * (d + heads * 448 + 1) + d * 64 + heads * 256 * d
    weights = layers * attention + 3 * d * (3 * 12288 + (layers - 3) * 9 * 2048)
    weights += 2 * d * d + 3 * d + 2 * d * vocab
    indexer = 4 * (rq * 32 * 128 + d * 128 + d * 32) + (2 * dense + 4 * sparse) * 32 * 129
    indexer += 2 * sparse * heads * (rkv + 64)
    return 6 * weights + 6 * layers * sparse * heads * (2 * rkv + 64) + indexers * indexer


def test_the_formula_gives_the_published_figures():
    figures = [megatron_flops(*case) / 1e9 for case in ((2048, 22), (131072, 22), (131072, 79))]
    assert figures == pytest.approx([285.949, 332.920, 376.350], abs=1e-3)


def test_the_glm_recipes_are_twelve():
    assert {name for name in built_in_recipes() if "glm" in name} == {f"glm{n}" for n in GPUS}


@pytest.mark.parametrize("name", GPUS)
def test_a_glm_recipe_fits_and_has_the_published_counts(cli, name, monkeypatch):
    monkeypatch.setattr("treadle.base.hub.download_model", None)
    found, is_old = plan(cli, f"glm{name}"), name.startswith("5.1")
    assert (found["fits"], found["world_size"]) == (True, GPUS[name])
    assert found["parameters"] == (743_911_199_232 if is_old else 743_377_000_704)
    expected = megatron_flops(load_recipe(f"glm{name}").data.max_length, 79 if is_old else 22)
    assert found["flops_per_token"] == pytest.approx(expected, rel=0.01)
    assert sorted(layer for stage in found["stages"] for layer in stage["layers"]) == [*range(79)]
    assert found["collectives"]["before"] > found["collectives"]["after"] > 0


def test_published_runs_are_predicted(cli):
    layout = "parallel={pp: 11, vpp: 1, schedule: 1f1b, layout: 'Et*6|(t*8|)*8,t*4|t*4mL'}"
    pretraining = plan(cli, "glm5.2-pretrain-h100", layout, *length(2048))
    assert pretraining["world_size"] == 352
    for seconds in (31.205, 32.002):
        assert pretraining["step_time"] == pytest.approx(seconds, rel=0.35)
    for size in (80_999 * 2**20, 69.684 * GIB, 65.230 * GIB):  # In use, reserved and allocated.
        assert pretraining["peak_memory_bytes"] == pytest.approx(size, rel=0.15)
    assert plan(cli, "glm5.2-lora-h100")["step_time"] == pytest.approx(4.639, rel=0.35)
    assert plan(cli, "glm5.2-sft-128k-gb200")["step_time"] == pytest.approx(143.249, rel=0.35)


def test_it_imports_no_torch_and_reads_local_data(cli):
    recipe = sft_recipe([{"text": "seven b"}] * 3, cluster={"gpu": "h100"})
    script = (
        "import sys; from treadle.cli import main\n"
        f"assert main(['plan', '--json', {recipe!r}]) == 0 and 'torch' not in sys.modules"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert found["tokens_per_step"] == 4 * 8


def test_it_reads_the_rows_of_a_built_in_task_and_of_a_pattern(cli):
    found = plan(cli, "quickstart-sft", "cluster.gpu=h100")
    assert found["tokens_per_step"] < 32 * 32
    Path("a[1]").mkdir()
    recipe = sft_recipe([{"text": "seven b"}] * 3, cluster={"gpu": "h100"})
    Path("train.jsonl").rename("a[1]/train.jsonl")
    assert plan(cli, recipe, "data.path=a[1]/t*.jsonl")["tokens_per_step"] == 4 * 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.tp=3", "rollout.tp=3"),
        ("reference.tp=3", "reference.tp=3"),
        ("rollout.replicas=2 rollout.ep=2", "rollout.ep=2"),  # Replicas share no experts.
    ],
)
def test_a_workers_layout_is_refused_by_its_own_key(cli, overrides, message):
    recipe = medium(grpo_recipe, grpo={"beta": 0.1, "placement": "disaggregated"})
    assert message in cli.refused("plan", recipe, *overrides.split())


def test_each_setting_moves_what_it_should(cli):
    def memory(*overrides):
        return plan(cli, medium(), *overrides)["stages"][0]["memory"]

    one = plan(cli, medium())
    base, count = one["stages"][0]["memory"], one["trainable_parameters"]
    assert base["gradients"] == 4 * count
    assert base["optimizer"] == pytest.approx(12 * count, rel=1e-4)
    assert sum(base.values()) == pytest.approx(one["peak_memory_bytes"])
    assert memory("parallel.dp=4")["optimizer"] == pytest.approx(base["optimizer"] / 4, rel=1e-4)
    assert memory("parallel.dp=4")["weights"] == base["weights"]
    assert memory("parallel.dp=4", "parallel.ep=4")["weights"] < 0.3 * base["weights"]
    assert memory("parallel.tp=2")["weights"] < 0.51 * base["weights"]
    assert memory("train.recompute=full")["activations"] < 0.6 * base["activations"]
    assert memory("model.lora={targets: [o_proj]}")["gradients"] < 1e-3 * base["gradients"]
    by_schedule = [
        memory("parallel.pp=2", f"parallel.schedule={name}")["activations"]
        for name in ("1f1b", "gpipe")
    ]
    assert by_schedule[1] > 8 * by_schedule[0]


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_traffic_goes_by_axis_and_time_adds_up(cli, axis):
    found = plan(cli, medium(), f"parallel.{axis}=2")
    for stage in found["stages"]:
        used = {name for name, traffic in stage["traffic"].items() if traffic["bytes"]}
        assert used - {"replicas", "expert_replicas"} == {axis}
        waiting = sum(traffic["time"] for traffic in stage["traffic"].values())
        total = stage["compute_time"] + waiting + stage["idle_time"]
        assert total == pytest.approx(found["step_time"])
    assert f"{axis} traffic" in cli.ok("plan", medium(), f"parallel.{axis}=2").out


def test_a_search_gives_overrides_that_plan_as_it_says(cli):
    recipe = medium()
    assert "it does not fit. " in cli.ok("plan", recipe).out
    found = plan(cli, recipe, "--search", "--gpus=8")["search"]
    times = [layout["step_time"] for layout in found]
    assert len(found) == 5
    assert times == sorted(times)
    for layout in found:
        pasted = plan(cli, recipe, *layout["overrides"])
        assert (pasted["fits"], pasted["world_size"]) == (True, 8)
        assert pasted["step_time"] == pytest.approx(layout["step_time"])
    for rival in ("{dp: 8}", "{dp: 8, ep: 8}", "{tp: 8}", "{pp: 8}", "{dp: 2, ep: 2, pp: 4}"):
        assert times[0] <= plan(cli, recipe, f"parallel={rival}")["step_time"]
    assert shlex.join(found[0]["overrides"]) in cli.ok("plan", recipe, "--search", "--gpus=8").out
    assert "no layout of 1 ranks" in cli.ok("plan", recipe, "--search").out


def test_grpo_counts_its_cache_and_its_reference(cli):
    recipe = medium(grpo_recipe, grpo={"max_completion_length": 512})
    plain, with_reference = plan(cli, recipe), plan(cli, recipe, "grpo.beta=0.1")
    memory = plain["stages"][0]["memory"]
    assert memory["kv_cache"] > 0
    assert with_reference["stages"][0]["memory"]["weights"] == 2 * memory["weights"]
    roles = with_reference["roles"]
    work = with_reference["train_time"] + roles["rollout"]["time"] + roles["reference"]["time"]
    assert with_reference["step_time"] == pytest.approx(work)


@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
def test_a_search_divides_the_devices_among_the_roles(cli, placement):
    recipe = medium(grpo_recipe, grpo={"beta": 0.1, "placement": placement})
    found = plan(cli, recipe, "--search", "--gpus=8")["search"]
    roles = {"actor", "rollout"} | ({"reference"} if placement == "disaggregated" else set())
    assert any(set(layout["ranks"]) == roles for layout in found)
    for layout in found:
        pasted = plan(cli, recipe, *layout["overrides"])
        assert pasted["world_size"] == sum(layout["ranks"].values()) == 8
        assert (pasted["fits"], pasted["step_time"]) == (True, pytest.approx(layout["step_time"]))
    apart = ["grpo.placement=rollout_apart", "rollout.replicas=2"]
    assert "rollout: dp=2" in cli.ok("plan", recipe, *apart).out
    ahead = plan(cli, recipe, *apart, "grpo.max_staleness=1")
    assert ahead["step_time"] < plan(cli, recipe, *apart)["step_time"]


def test_the_graph_comes_with_its_collectives(cli):
    text = cli.ok("plan", sft_recipe(), "--graph").out
    assert "linear_weight_grad" in text
    assert "all_reduce" not in text.split("// collectives")[0]
    *_, before, after = text.split()
    assert int(before) > int(after) == 0
    last = cli.ok("plan", medium(), "parallel={tp: 2, pp: 2}", "--graph", "--rank=3").out
    assert "// stage 1" in last
    assert "// stage 0" not in last
    assert "all_reduce{tp}" in last


def test_a_gpu_is_planned_with_the_dtypes_that_it_would_run(cli):
    recipe = medium()
    assert re.search(r"bf16\[tokens,\d+\] = linear", cli.ok("plan", recipe, "--graph").out)
    on_cpu = cli.ok("plan", recipe, "--graph", "cluster.gpu=null", "model.dtype=bfloat16").out
    assert "bf16[tokens" not in on_cpu


def test_a_slurm_job_is_warned_in_time_to_end_its_step(cli):
    found = plan(cli, "glm5.2-sft-h100", "--slurm")
    assert int(re.search(r"--signal=TERM@(\d+)", found["slurm"])[1]) > found["step_time"] + 60
    assert "would book GPUs" in cli.refused(
        "plan", "glm5.2-sft-h100", "--slurm", "train.device=cpu"
    )


def test_a_slurm_script_books_processors_memory_and_the_time_to_save(cli):
    def options(recipe):
        found = plan(cli, recipe, "--slurm")
        return found, dict(re.findall(r"#SBATCH --(.*)=(?:TERM@)?(\d+)", found["slurm"]))

    (full, booked), (_, small) = options("glm5.2-sft-h100"), options("glm5.2-lora-h100")
    assert int(booked["cpus-per-task"]) >= 4
    assert int(booked["mem"]) >= 8 * 8
    assert f"srun --kill-on-bad-exit=1 --cpus-per-task={booked['cpus-per-task']} " in full["slurm"]
    assert int(booked["signal"]) > 12 * full["trainable_parameters"] / 1e9 > int(small["signal"])
    assert 60 * int(booked["time"]) > 3 * int(booked["signal"])


def test_a_slurm_script_hands_over_every_value_as_it_was_given(cli, monkeypatch):
    folder = Path("a b'$(touch marked)").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    values = ['output="x\\n#SBATCH --qos=y `touch marked`"', "data.path=$HOME;'*\n.jsonl"]
    Path("job.sh").write_text(script := cli.ok("plan", "glm5.2-lora-h100", "--slurm", *values).out)
    options = dict(line[10:].split("=") for line in script.splitlines() if line[:7] == "#SBATCH")
    assert (options["nodes"], options["ntasks"], options["gpus-per-node"]) == ("26", "208", "8")
    assert "qos" not in options

    Path("srun").write_text('#!/bin/bash\nprintf "%s\\0" "$PWD" "$@"')
    Path("srun").chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    words = subprocess.check_output(["bash", folder / "job.sh"], cwd="..", env=environment)
    where, *command = words.decode().split("\0")[:-1]
    assert (where, command[-4:]) == (str(folder), ["train", "glm5.2-lora-h100", *values])
    assert not list(folder.parent.rglob("marked"))


def own_gpu(**changes):
    figures = yaml.safe_load((ROOT / "python/treadle/hardware/h100.yaml").read_text())
    Path("mine.yaml").write_text(yaml.safe_dump(figures | changes))
    return "cluster.gpu=mine.yaml"


def test_a_users_gpu_is_a_file(cli):
    recipe = medium()
    theirs, ours = plan(cli, recipe), plan(cli, recipe, own_gpu(memory_gib=141 * 2))
    assert (theirs["fits"], ours["fits"], ours["hardware"]) == (False, True, "mine")
    assert "mine.yaml: memory_gib" in cli.refused("plan", recipe, own_gpu(memory_gib=0))
    assert "mine.yaml: memroy" in cli.refused("plan", recipe, own_gpu(memroy=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cluster.gpu=v100", "a100-40, a100-80, gb200, h100, h200, l4, rtx4090, rtx5090 or a"),
        ("cluster.gpu=absent.yaml", "absent.yaml: No such file"),
        ("model.dtype=float32", "no tflops for model.dtype=float32"),
        ("data.path=a**b.jsonl", "data.path: "),
        ("parallel.tp=3", "parallel.tp=3"),
        ("parallel.pp=2 parallel.layout=Et|tL", "parallel.layout has 2 t"),
        ("parallel.dp=2000000000 parallel.cp=2000000000 cluster.gpu=null", "above the limit"),
        ("train.batch_size=2000000000", "is past the limit"),
        ("train.batch_size=1000000", "train.batch_size makes"),
        ("model.config.rms_norm_esp=8", "did you mean rms_norm_eps?"),
        ("--gpus=8", "--gpus needs --search"),
        ("--search --gpus=0", "--gpus=0"),
        ("--graph --rank=1", "--rank=1 must be from 0 to 0"),
        ("--measure", "--measure is for this machine"),
    ],
)
def test_a_mistake_is_named(cli, arguments, message):
    assert message in cli.refused("plan", medium(), *arguments.split())


def test_this_machine_is_measured_once(cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    recipe = sft_recipe(model={"path": model_folder("model")})
    first, second = cli.ok("plan", recipe, "--json"), cli.ok("plan", recipe, "--json")
    assert ("measuring" in first.err, "measuring" in second.err) == (True, False)
    assert first.out == second.out
    found = json.loads(first.out)
    assert found["fits"]
    assert found["stages"][0]["memory"]["weights"] == 4 * found["parameters"]


def with_memory(monkeypatch, mib):
    monkeypatch.setattr(local, "resident_bytes", lambda: 0)
    monkeypatch.setattr(local, "memory_bytes", lambda: int(mib * 2**20))


def test_unset_settings_are_chosen_to_fit_and_set_ones_are_refused(cli, monkeypatch):
    rows, deep = [{"input_ids": [3] * 500}] * 8, LLAMA | {"num_hidden_layers": 8, "vocab_size": 40}
    recipe = sft_recipe(rows, model={"config": deep}, train={"steps": 1, "batch_size": 8})
    assert "taking" not in cli.ok("train", recipe).err
    with_memory(monkeypatch, 12)
    assert "taking train.micro_batch_tokens=1024, to" in cli.ok("train", recipe, "output=a").err
    assert load_recipe("a/recipe.yaml").train.micro_batch_tokens == 1024
    assert read_jsonl("a/metrics.jsonl")[0]["loss"] == pytest.approx(
        read_jsonl("run/metrics.jsonl")[0]["loss"]
    )
    with_memory(monkeypatch, 4)
    assert "taking train.recompute=full" in cli.ok("train", recipe, "output=b").err

    message = cli.refused("train", recipe, "output=c", "train.recompute=none")
    nearest = message.split("It would fit with ")[1].split(". ")[0].split()
    assert "train.recompute=full" in nearest
    assert not Path("c").exists()
    assert "taking" not in cli.ok("train", recipe, "output=c", *nearest).err
    with_memory(monkeypatch, 0.1)
    assert "go to activations: set train.recompute=full" in cli.refused("train", recipe, "output=d")
    cli.ok("train", recipe, "output=d", "train.check_memory=false")


def test_a_model_that_is_too_large_is_pointed_to_lora_and_nf4(cli, monkeypatch):
    wide = LLAMA | {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 40}
    recipe = sft_recipe(model={"config": wide}, train={"steps": 1})
    with_memory(monkeypatch, 13)
    nearest = cli.refused("train", recipe).split("It would fit with ")[1].split(". ")[0].split()
    assert nearest[:3] == ["model.lora.rank=16", "model.dtype=bfloat16", "model.quantize=nf4"]
    cli.ok("train", recipe, *nearest)


def test_plans_know_packed_and_sharded_weights(cli):
    wide = LLAMA | {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 40}
    recipe = sft_recipe(model={"config": wide}, cluster={"gpu": "h100"})

    def memory(*more):
        return json.loads(cli.ok("plan", recipe, "--json", *more).out)["stages"][0]["memory"]

    whole, sharded = memory("parallel.dp=4"), memory("parallel.dp=4", "parallel.fsdp=true")
    for kind in ("weights", "gradients"):
        assert sharded[kind] == pytest.approx(whole[kind] / 4, rel=0.02)
    matrices = 256 * (2 * 256 + 2 * 128 + 3 * 512)
    plain, packed = (memory("model.lora.rank=1", f"model.quantize={q}") for q in ("false", "nf4"))
    assert plain["weights"] - packed["weights"] == matrices * (2 - 36 / 64)


def test_the_search_turns_to_fsdp_when_nothing_else_fits(cli):
    # Its one layer and one head of keys leave only dp.
    huge = LLAMA | {"hidden_size": 32768, "intermediate_size": 131072, "vocab_size": 40}
    recipe = sft_recipe(model={"config": huge}, cluster={"gpu": "h100"}, train={"batch_size": 64})
    found = cli.ok("plan", recipe, "--search", "--gpus", 64).out
    assert "parallel.fsdp=true" in found


def test_train_goes_on_when_the_gpus_cannot_be_planned_for(cli):
    recipe = sft_recipe(train={"steps": 1}, cluster={"gpu": "h100"})
    assert "no tflops for model.dtype" in cli.ok("train", recipe, "model.dtype=float32").err
