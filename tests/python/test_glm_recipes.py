"""Each GLM recipe trains, once overrides have shrunk its model, its data and its mesh."""

import random

import pytest
from samples import GLM, read_jsonl, write_jsonl
from treadle import load_recipe
from treadle.recipe.loading import built_in_recipes

# Six layers keep GLM-5.2's first group of shared indexers, which both layouts cut through.
SIZES = {key: value for key, value in GLM.items() if key != "indexer_types"}
SIZES |= {"num_hidden_layers": 6, "vocab_size": 40}
LAYOUTS = {1: "Et*4|t*2mL", 2: "Et*3||t*2|tmL"}
SMALL = [
    *(f"model.config.{key}={value}" for key, value in SIZES.items()),
    *("model.path=null", "data.max_length=24", "data.pack_length=24"),
    *("train.micro_batch_tokens=24", "train.batch_size=4", "train.steps=2"),
    "optimizer.warmup_steps=0",
]


RECIPES = [name for name in built_in_recipes() if name.startswith("glm")]
ALONE = "parallel={dp: 1, tp: 1, pp: 1, vpp: 1, cp: 1, ep: 1, layout: null, schedule: 1f1b}"


def shrunken_mesh(name):
    published = load_recipe(name).parallel.model_dump(include={"dp", "tp", "pp", "vpp", "cp", "ep"})
    sizes = (f"parallel.{axis}={min(size, 2)}" for axis, size in published.items())
    return (*sizes, f"parallel.layout={LAYOUTS[published['vpp']]}")


def train(cli, name, output, *mesh):
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(40), k=rng.randint(6, 24))} for _ in range(32)]
    write_jsonl("train.jsonl", rows)
    cli.ok("train", name, *SMALL, *mesh, f"output={output}")
    return read_jsonl(f"{output}/metrics.jsonl")


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_alone(cli, name):
    assert [line["step"] for line in train(cli, name, "alone", ALONE)] == [1, 2]


@pytest.mark.parametrize("name", {(shrunken_mesh(n), "lora" in n): n for n in RECIPES}.values())
def test_each_distinct_mesh_trains_as_one_process_does(cli, name):
    ours, theirs = train(cli, name, "mesh", *shrunken_mesh(name)), train(cli, name, "alone", ALONE)
    assert [line["step"] for line in ours] == [1, 2]
    for key in ("loss", "grad_norm", "mtp_loss", "indexer_loss"):
        assert [line[key] for line in ours] == pytest.approx([x[key] for x in theirs], rel=1e-3)
