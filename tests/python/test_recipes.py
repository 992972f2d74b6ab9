import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT, grpo_recipe, sft_recipe
from treadle import InputError, load_recipe
from treadle.recipe import yaml_text
from treadle.recipe.loading import TRL_NAMES, built_in_recipes, recipe_text
from treadle.recipe.sections import KEYS

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cli")]


def test_the_reference_lists_exactly_the_keys_that_exist():
    text = (ROOT / "docs/recipes.md").read_text()
    cells = re.findall(r"^\| (`.*?`) \|", text.split("## Keys")[1].split("\n## ")[0], re.M)
    listed = [key.strip("`") for cell in cells for key in cell.split(", ")]
    assert sorted(listed) == sorted(KEYS)


def test_the_page_for_users_of_trl_names_only_keys_that_exist():
    named = re.findall(r"`([a-z]+\.[a-z_]+)[`:]", (ROOT / "docs/trl.md").read_text())
    assert {*named, *TRL_NAMES.values()} <= set(KEYS)


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_printed_built_in_recipe_is_that_recipe(cli, name):
    assert name in cli.ok("recipes").out
    Path("copy.yaml").write_text(cli.ok("recipes", name).out)
    assert load_recipe("copy.yaml") == load_recipe(name)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-5", 1e-5), ("1E3", 1000.0), (".5", 0.5), ("010", 10), ("1_000", 1000), ("~", None)],
        *[("1f1b", "1f1b"), ("2026-01-02", "2026-01-02"), ("1:30", "1:30"), ("'1e-5'", "1e-5")],
        *[("~/x", "~/x"), ("[1e-1, a]", [0.1, "a"]), ("False", False)],
    ],
)
def test_yaml_is_read_as_typed(text, value):
    parsed = yaml_text.parse(text, "test")
    assert (parsed, type(parsed)) == (value, type(value))


@given(st.text("0123456789eE.-+_:x~no") | st.floats(allow_nan=False) | st.integers())
def test_written_yaml_reads_back_the_same_here_and_elsewhere(value):
    text = yaml_text.dump({"key": value})
    assert yaml_text.parse(text, "test") == yaml.safe_load(text) == {"key": value}


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_working_folder(monkeypatch):
    grpo_recipe(data={"chat_template": "t.jinja", "eval_path": "~/test.jsonl"})
    home = Path.cwd()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert load_recipe("../recipe.yaml", ["data.path=*.csv"]).data.path == f"{home}/elsewhere/*.csv"
    recipe = load_recipe("../recipe.yaml", ["output=out"])
    assert recipe.output == str(home / "elsewhere/out")
    assert recipe.data.path == str(home / "train.jsonl")
    assert recipe.data.eval_path == str(Path.home() / "test.jsonl")
    assert recipe.data.chat_template == str(home / "t.jinja")
    assert recipe.grpo.reward == [f"{home}/rewards.py:evens"]
    recipe = load_recipe("../recipe.yaml", ["grpo.reward=[r.py:f, a.b:f, exact_match]"])
    assert recipe.grpo.reward == [f"{home}/elsewhere/r.py:f", "a.b:f", "exact_match"]


def test_a_name_is_a_hub_id_unless_a_folder_starts_it():
    Path("models").mkdir()
    for name, resolved in [
        ("owner/name", "owner/name"),
        ("models/x", str(Path.cwd() / "models/x")),
    ]:
        assert load_recipe(sft_recipe(model={"path": name})).model.path == resolved


def test_overrides_reach_into_mappings_and_merge_into_sections():
    overrides = ["model.config.vocab_size=300", "optimizer={eps: 1e-6}", "train.epochs=2"]
    recipe = load_recipe(sft_recipe(), overrides)
    assert (recipe.model.config["vocab_size"], recipe.model.config["hidden_size"]) == (300, 32)
    assert (recipe.optimizer.eps, recipe.optimizer.lr) == (1e-6, 1e-2)
    assert (recipe.train.epochs, recipe.train.steps) == (2, None)


@pytest.mark.parametrize("write", [sft_recipe, grpo_recipe])
def test_the_resolved_recipe_has_every_key_and_means_the_same_anywhere(write):
    recipe = load_recipe(write())
    Path("other").mkdir()
    Path("other/r.yaml").write_text(recipe_text(recipe))
    assert load_recipe("other/r.yaml").model_dump() == recipe.model_dump()
    written = yaml.safe_load(recipe_text(recipe))
    assert all(key.split(".")[1] in written[key.split(".")[0]] for key in KEYS if "." in key)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "train.stpes; did you mean train.steps?"),
        ("trian.steps=3", "did you mean train.steps?"),
        ("train.lr=1", "did you mean optimizer.lr?"),
        ("steps=3", "did you mean train.steps?"),
        ("train=3", "train is a section"),
        ("train.steps", "write key=value"),
        ("train.steps=[", "not valid YAML"),
        ("train.steps=many", "train.steps='many': should be an integer"),
        ("train.steps=2.5", "train.steps=2.5"),
        ("train.steps=true", "train.steps=True"),
        ("train.steps.x=1", "train.steps="),
        ("train.batch_size=0", "train.batch_size=0"),
        ("optimizer.lr=.nan", "optimizer.lr=nan"),
        ("optimizer.betas=[0.9]", "optimizer.betas"),
        ("optimizer.min_lr=1e-6", "optimizer.min_lr needs optimizer.schedule"),
        ("grpo.loss_type=bnpo", "'dapo', 'grpo', 'dr_grpo' or 'cispo'"),
        ("grpo.num_generations=1", "grpo.num_generations=1"),
        ("grpo.temperature=0", "grpo.temperature=0"),
        ("grpo.mini_batch_size=3", "does not divide train.batch_size=4"),
        ("grpo.reward_weights=[1, 2]", "2 values for the 1 functions"),
        ("grpo.reward=[]", "needs grpo.reward"),
        ("model.init=pretrained", "needs model.path"),
        ("model.config={}", "set model.path"),
        ("data.pack_length=64", "data.pack_length does not apply to task grpo"),
        ("task=sft", "grpo.num_generations does not apply to task sft"),
    ],
)
def test_a_bad_setting_is_named(cli, override, message):
    assert message in cli.refused("train", grpo_recipe(), override)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "key", ["train.report_to", "model.attn_implementation", "grpo.tools", "data.streaming"]
)
def test_a_key_that_is_no_slip_gets_no_guess(cli, key):
    assert "did you mean" not in cli.refused("train", grpo_recipe(), f"{key}=1")


def test_a_gpu_that_is_not_there_is_refused(cli):
    message = cli.refused("train", grpo_recipe(), "train.device=cuda")
    assert "train.device=cuda, but torch finds 0 GPUs" in message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe is a mapping"),
        ("task: sft\ntrain:\n\tsteps: 1", "r.yaml, line 3"),
        ("task: sft\ntask: grpo", "line 2: not valid YAML: task is set twice"),
        ("task: sft\noutput: x\ndata:\n", "does not set data.path"),
        ("task: !!python/name:os.getcwd", "not valid YAML"),
        ("extends: r.yaml", "r.yaml, which leads back to it"),
        ("extends: glm52", "did you mean glm5.2?"),
        ("extends: [a]", "should be a file or a built-in recipe"),
        ("optimiser: {lr: 1}", "did you mean optimizer?"),
    ],
)
def test_a_bad_recipe_file_is_explained(cli, text, message):
    Path("r.yaml").write_text(text)
    assert message in cli.refused("train", "r.yaml")


def test_a_recipe_extends_another_key_by_key():
    Path("bases").mkdir()
    Path("bases/mine.yaml").write_text("extends: glm5.2-lora-h100\ndata: {path: rows.jsonl}")
    Path("r.yaml").write_text(
        "extends: bases/mine.yaml\ntrain.epochs: 2\nmodel: {config: {index_topk: 8}, lora: null}"
    )
    recipe = load_recipe("r.yaml")
    assert recipe.data.path == str(Path("bases/rows.jsonl").absolute())
    assert recipe.output == str(Path("runs/glm5.2-lora-h100").absolute())
    assert (recipe.train.steps, recipe.train.epochs, recipe.model.lora) == (None, 2, None)
    assert (recipe.model.config["index_topk"], recipe.model.config["hidden_size"]) == (8, 6144)


def test_an_unknown_recipe_gets_the_nearest_built_in(cli):
    assert "did you mean quickstart-sft?" in cli.refused("train", "quickstart_sft")
    assert "did you mean quickstart-sft?" in cli.refused("recipes", "quickstart_sft")


def test_a_value_is_taken_as_meant_where_its_key_needs_that():
    typed = ["task=SFT", "train.steps=1e2", "train.batch_size='4'", "optimizer.lr='1e-2'"]
    typed += ["data.eval_path=None", "train.recompute=None", "data.shuffle='true'"]
    assert load_recipe(sft_recipe(), typed) == load_recipe("recipe.yaml", ["train.steps=100"])
    assert load_recipe("recipe.yaml", ["model.adapter=A/B"]).model.adapter == "A/B"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  stpes: 3", "r.yaml, line 4: unknown setting train.stpes; did you"),
        ("train:\n  steps: many", "r.yaml, line 3: train.steps='many'"),
        ("learning_rate: 1e-5", "line 2: unknown setting learning_rate; did you mean optimizer.lr"),
        ("output: 2026", "line 2: output=2026: should be a string; put it in quotes"),
        ("train:\n\tsteps: 3", "not tabs"),
        ("train:\n  seed:\xa01\n  steps: 3", "no-break space"),
        ("train:\n  seed:1\n  steps: 3", "a space after its colon"),
        ("a: &a [*a]", "limit of 50 levels"),
        ("a: " + "[" * 2000, "limit of 50 levels"),
        ("#" * 1_000_000, "limit of 1,000,000 characters"),
        (
            "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit of 100,000 values",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_a_recipe_file_is_named_with_its_line_and_cause(cli, text, message):
    Path("r.yaml").write_text(f"extends: quickstart-sft\n{text}")
    assert message in cli.refused("train", "r.yaml")


def test_a_bad_override_is_not_blamed_on_the_file(cli):
    assert "line" not in cli.refused("train", sft_recipe(), "train.steps=many")


def test_a_mapping_to_a_column_that_sft_never_reads_is_refused():
    with pytest.raises(InputError, match=r"data\.columns\.sytem .* did you mean system"):
        load_recipe("quickstart-sft", ["data.columns={user: q, sytem: s}"])
    assert load_recipe("quickstart-grpo", ["data.columns={answer: a}"]).data.columns


def test_an_override_keeps_its_hash_and_takes_none_and_capitals():
    typed = ["output=runs/try #2", "grpo.stop_tokens=None", "cluster.gpu=H100"]
    recipe = load_recipe("quickstart-grpo", typed)
    assert Path(recipe.output).name == "try #2"
    assert (recipe.grpo.stop_tokens, recipe.cluster.gpu) == ([], "h100")
