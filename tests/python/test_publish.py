"""The model card, and the upload to a mock of the hub."""

import json
from pathlib import Path

import pytest
from hub_server import HubServer
from huggingface_hub import ModelCard, constants
from samples import LLAMA, contents, grpo_recipe, model_folder, read_jsonl, sft_recipe


@pytest.fixture
def hub(cli, monkeypatch):
    with HubServer() as server:
        server.serve_this_process(monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setenv("HF_TOKEN", server.token)
        yield server


def test_the_card_names_the_base_the_settings_and_the_results(cli, hub):
    commit = hub.commit("org/base", contents(model_folder("folder", LLAMA)))
    cli.ok(
        "train", sft_recipe(model={"path": "org/base", "lora": {"rank": 3}}, data={"eval_split": 2})
    )
    for name, library in (("model", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(f"run/{name}/README.md")
        assert (card.data.base_model, card.data.library_name) == ("org/base", library)
        loss = read_jsonl("run/metrics.jsonl")[-1]["eval_loss"]
        for part in (commit, f"| Held-out `loss` | {loss:.4g} |", "lr: 0.01", "rank: 3", "2 steps"):
            assert part in card.text


def test_a_card_follows_the_run_until_it_is_edited(cli):
    card = Path("run/model/README.md")
    cli.ok("train", recipe := sft_recipe())
    cli.ok("train", recipe, "train.steps=3")
    assert "3 steps" in card.read_text()
    card.write_text(mine := card.read_text() + "Mine.")
    cli.ok("train", recipe, "train.steps=4", "optimizer.lr=0.5e-3")
    cli.ok("export", "run", "--out", "newest")
    assert Path("newest/README.md").read_text() == mine
    assert "other weights" in cli.ok("export", "run", "--out", "earlier", "--step", "3").err
    assert "lr: 0.01" in Path("earlier/README.md").read_text()
    cli.ok("train", recipe, "--overwrite")
    assert card.read_text() == mine


@pytest.mark.parametrize("form", [[], ["--adapter"]])
def test_an_upload_is_private_whole_and_holds_no_path_or_secret(cli, hub, tmp_path, form):
    model_folder("base", LLAMA)
    for name, key in (
        ("config.json", "_name_or_path"),
        ("tokenizer_config.json", "tokenizer_file"),
    ):
        file = Path("base", name)
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: str(tmp_path)}))
    data = {"chat_template_kwargs": {"key": "s3cret"}, "columns": {"system": {"text": "s3cret"}}}
    rows = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    cli.ok("train", grpo_recipe(rows, model={"path": "base", "lora": {}}, data=data))
    said = cli.ok("export", "run", "--push-to-hub", "me/tuned", "--out", "out", *form).out
    assert said.split() == ["out", f"{hub.address}/me/tuned"]
    files = hub.repos["me/tuned"]["main"][1]
    assert hub.private["me/tuned"]
    assert {name for name, data in contents("out").items() if files[name] != data} <= {
        "adapter_config.json"
    }
    assert b"evens" in files["README.md"]
    for name, data in files.items():
        assert not any(word.encode() in data for word in (tmp_path.name, "s3cret", hub.token)), name


def test_an_upload_replaces_only_a_model_and_never_changes_who_sees_it(cli, hub, monkeypatch):
    cli.ok("train", sft_recipe())
    old = {"model-00001-of-00002.safetensors": "old", "LICENSE": "mine", "README.md": "mine"}
    first = hub.commit("me/open", old)
    assert "exists and is public; add --public" in cli.refused(
        "export", "run", "--push-to-hub", "me/open"
    )
    assert hub.repos["me/open"]["main"][0] == first
    cli.ok("export", "run", "--push-to-hub", "me/open", "--public")
    mine = dict.fromkeys(("LICENSE", "README.md"), b"mine")
    assert hub.repos["me/open"]["main"][1] == contents("run/model") | mine
    cli.ok("export", "run", "--push-to-hub", "new", "--public")
    assert not hub.private["me/new"]
    cli.ok("score", "me/new", "train.jsonl", "--out", "scores.jsonl")
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert "hf auth login" in cli.refused(
        "export", "run", "--push-to-hub", "me/other", "--out", "out"
    )
    assert not Path("out").exists()
    assert "--push-to-hub" in cli.refused("export", "run")
