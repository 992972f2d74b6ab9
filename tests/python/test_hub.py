"""The hub, as its real client and `datasets` see a server of ours on loopback."""

import json
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import pytest
from hub_server import HubServer
from samples import LLAMA, contents, model_folder, outcome, sft_recipe
from treadle import InputError, Source
from treadle.data.rows import Rows
from treadle.model.adapter import read_base


@pytest.fixture
def hub(cli, monkeypatch):
    with HubServer() as server:
        server.serve_this_process(monkeypatch)
        yield server


def test_only_the_files_that_transformers_would_load_are_fetched(hub):
    index = "model.safetensors.index.json"
    files = {"config.json": "{}", "a.safetensors": "a", "other.safetensors": "other"}
    files |= {"pytorch_model.bin": "", "modeling.py": ""}
    files[index] = json.dumps({"weight_map": {"x": "a.safetensors", "y": "pytorch_model.bin"}})
    hub.commit("owner/name", files)
    Source("owner/name", init="random")
    assert hub.fetched == {"config.json"}
    Source("owner/name")
    assert hub.fetched == {"a.safetensors", "config.json", index}

    hub.fetched.clear()
    hub.commit("owner/both", files | {"model.safetensors": "one"})
    Source("owner/both")
    assert hub.fetched == {"config.json", "model.safetensors"}

    hub.fetched.clear()
    config = json.dumps({"transformers_weights": "other.safetensors"})
    hub.commit("owner/named", files | {"model.safetensors": "one", "config.json": config})
    Source("owner/named")
    assert hub.fetched == {"config.json", "other.safetensors"}


def test_an_adapter_on_the_hub_is_followed_to_its_bases_revision_and_names_it_again(hub, cli):
    first = hub.commit("owner/base", contents(model_folder("first", LLAMA)))
    cli.ok("train", sft_recipe(model={"path": "owner/base", "lora": {}}))
    assert (read_base(Path("run/adapter")).name, read_base(Path("run/adapter")).revision) == (
        "owner/base",
        first,
    )
    hub.commit("owner/base", later := contents(model_folder("later", LLAMA, seed=1)))
    # A repository with an adapter's config is an adapter, whatever else it holds.
    hub.commit("owner/adapter", later | contents("run/adapter"))
    for output, model in [
        ("named", {"path": f"owner/base@{first}", "adapter": "owner/adapter"}),
        ("followed", {"path": "owner/adapter"}),
    ]:
        cli.ok("train", sft_recipe(model=model, output=output))
    assert contents("named/adapter") == contents("followed/adapter")
    assert read_base(Path("named/adapter")) == read_base(Path("run/adapter"))
    changed = sft_recipe(model={"path": "owner/base", "adapter": "owner/adapter"}, output="x")
    assert "was trained on other weights" in cli.refused("train", changed)


def test_a_model_with_only_pickles_is_refused(hub):
    hub.commit("owner/name", {"config.json": "{}", "pytorch_model.bin": ""})
    with pytest.raises(InputError, match="no safetensors"):
        Source("owner/name")
    assert hub.fetched == {"config.json"}


def named_rows(*names):
    return {name: json.dumps({"text": name}) for name in names}


def texts(*args):
    return [row.columns["text"] for row in Rows(*args)]


def test_a_data_set_has_the_rows_that_datasets_gives(hub):
    import datasets

    pyarrow.parquet.write_table(pyarrow.table({"text": ["parquet"]}), "a.parquet")
    shards = [
        f"data/{split}-00000-of-00001.jsonl" for split in ("train", "raw_train", "train_1k", "test")
    ]
    hub.commit("datasets/owner/splits", named_rows(*shards))
    both = named_rows("train.jsonl") | {"train.parquet": Path("a.parquet").read_bytes()}
    hub.commit("datasets/owner/formats", both)
    for name, split in [
        ("splits", "train"),
        ("splits", "train_1k"),
        ("splits", "test"),
        ("formats", "train"),
    ]:
        ours = texts(f"owner/{name}:{split}")
        assert ours == list(datasets.load_dataset(f"owner/{name}", split=split)["text"])
        assert len(ours) == 1
    assert texts("owner/splits", "test") == shards[3:]
    with pytest.raises(InputError, match="no split dev; the choices are"):
        texts("owner/splits:dev")


CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: "train_en*"}]}
- {config_name: de, data_files: [{split: train, path: "train_de*"}]}
- {config_name: nested, data_files: train_en.jsonl, field: rows}
---
"""


def test_a_card_names_the_configs_and_without_one_a_folder_is_one(hub):
    hub.commit(
        "datasets/owner/name", named_rows("train_en.jsonl", "train_de.jsonl") | {"README.md": CARD}
    )
    assert texts("owner/name:de/train") == ["train_de.jsonl"]
    for name, message in [
        ("owner/name", "has the configs en, de, nested; write owner/name:CONFIG/train"),
        ("owner/name:fr/train", "has no config fr"),
        ("owner/name:nested/train", "with the option field"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(name)
    hub.commit("datasets/owner/plain", named_rows("a/train.jsonl", "b/train.jsonl"))
    assert texts("owner/plain:b/train") == ["b/train.jsonl"]


def test_a_run_keeps_to_its_datas_commit_and_goes_on_offline(hub, cli, monkeypatch):
    first = hub.commit("datasets/owner/name", {"train.jsonl": '{"text": "first"}'})
    cli.ok("train", sft_recipe(data={"path": "owner/name"}), "train.steps=4", "output=whole")
    cli.ok("train", "recipe.yaml")
    hub.commit("datasets/owner/name", {"train.jsonl": '{"text": "second"}'})
    assert (texts("owner/name"), texts(f"owner/name@{first}:train")) == (["second"], ["first"])
    cli.ok("train", "recipe.yaml", "train.steps=3")
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cli.ok("train", "recipe.yaml", "train.steps=4")
    assert outcome("run") == outcome("whole")
    assert (texts("owner/name"), hub.requests) == (["second"], [])


@pytest.mark.parametrize("weight_map", [None, [], {"x": 1}])
def test_a_malformed_index_is_named(hub, weight_map):
    index = json.dumps({"weight_map": weight_map})
    hub.commit("owner/name", {"config.json": "{}", "model.safetensors.index.json": index})
    with pytest.raises(InputError, match=r"index\.json has no weight_map"):
        Source("owner/name")


@pytest.mark.parametrize("fetch", [Source, Rows])
def test_the_clients_errors_say_what_to_do(hub, monkeypatch, fetch):
    for name in ("owner/known", "datasets/owner/known"):
        hub.commit(name, {"config.json": "{}"})
    for name, message in [
        ("owner/gated", "owner/gated is gated: accept its terms"),
        ("owner/name", "owner/name is neither on this disk nor on the hub; check the name"),
        ("owner/known@v2", "no such branch, tag or commit"),
    ]:
        with pytest.raises(InputError, match=message):
            fetch(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="a/b is not on this disk, and HF_HUB_OFFLINE forbids"):
        fetch("a/b")


@pytest.mark.parametrize(
    ("error", "advice"),
    [(ConnectionError(), "the connection"), (OSError(28, "No space left"), "set HF_HOME")],
)
def test_a_failed_download_says_what_to_do(cli, monkeypatch, error, advice):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    message = cli.refused("train", sft_recipe(model={"path": "owner/name"}))
    assert "owner/name" in message
    assert advice in message
