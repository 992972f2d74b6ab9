"""The hub: its client replaced by one that serves from memory, or sent to a server of ours."""

import json
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from processes import PATIENCE, job
from samples import contents, model_folder, sft_recipe
from treadle import InputError, Source, load_recipe, train
from treadle.data.rows import Rows
from treadle.model.adapter import read_base, write_base


@pytest.fixture
def served(cli, monkeypatch):
    """The repository's files; those that get downloaded appear under cache/."""
    files = {}

    def download(repo, name, **_):
        path = Path("cache", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(files[name])
        return str(path)

    def snapshot(repo, allow_patterns, revision):
        for name in files:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                download(repo, name)
        return "cache"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return files


def downloaded():
    return sorted(path.name for path in Path("cache").iterdir())


def test_only_the_needed_files_of_a_model_are_fetched(served):
    index = "model.safetensors.index.json"
    served.update(dict.fromkeys(["config.json", "a.safetensors", "other.safetensors"], "{}"))
    served.update({"pytorch_model.bin": "", "modeling.py": ""})
    served[index] = json.dumps({"weight_map": {"x": "a.safetensors", "y": "pytorch_model.bin"}})
    Source("owner/name", init="random")
    assert downloaded() == ["config.json", index]
    Source("owner/name")
    assert downloaded() == ["a.safetensors", "config.json", index]


def test_an_adapter_on_the_hub_is_followed_to_its_base_and_names_it_again(served, monkeypatch):
    base = Source(model_folder("base"), lora={})
    base.export_adapter(base.load(), "adapter")
    write_base(Path("adapter"), "owner/base")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo, **_: Path(repo).name)
    for output, model in [
        ("named", {"path": "owner/base", "adapter": "owner/adapter"}),
        ("followed", {"path": "owner/adapter"}),
    ]:
        train(load_recipe(sft_recipe(model=model, output=output)))
    assert read_base(Path("named/adapter")) == "owner/base"
    assert contents("named/adapter") == contents("followed/adapter")


def test_a_model_with_only_pickles_is_refused(served):
    served.update({"config.json": "{}", "pytorch_model.bin": ""})
    with pytest.raises(InputError, match="no safetensors"):
        Source("owner/name")
    assert downloaded() == ["config.json"]


def test_a_data_set_is_chosen_by_subset_and_split(served):
    names = ["a/train-0.jsonl", "a/train-1.jsonl", "a/test.jsonl", "a/train_sft.jsonl"]
    served.update({name: json.dumps({"text": name}) for name in [*names, "README.md"]})

    def texts(*args):
        return [row.columns["text"] for row in Rows(*args)]

    assert texts("owner/name") == names[:2]
    assert texts("owner/name", "test") == texts("owner/name:a/test") == ["a/test.jsonl"]
    served["b/train.jsonl"] = '{"text": "b"}'
    assert texts("owner/name:b/train") == ["b"]
    with pytest.raises(InputError, match="several subsets"):
        texts("owner/name")
    with pytest.raises(InputError, match="no split dev"):
        texts("owner/name:dev")


@pytest.mark.parametrize("weight_map", [None, [], {"x": 1}])
def test_a_malformed_index_is_named(served, weight_map):
    index = json.dumps({"weight_map": weight_map})
    served.update({"config.json": "{}", "model.safetensors.index.json": index})
    with pytest.raises(InputError, match=r"index\.json has no weight_map"):
        Source("owner/name")


class RefusingHub(BaseHTTPRequestHandler):
    """Answers as the hub does for a repository that is gated, or else unknown."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


ASKING = """
import sys
from treadle import InputError, Source, hub
for name in sys.argv[1:]:
    for fetch in (Source, lambda name: hub.download_data(name, "train")):
        try:
            fetch(name)
        except InputError as error:
            print(error)
"""


def test_the_real_clients_errors_say_what_to_do(cli):
    def messages(*names, offline=0):
        settings = {"HF_ENDPOINT": address, "HF_HOME": "home", "HF_HUB_OFFLINE": offline}
        settings |= {"HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "127.0.0.1"}
        with job(sys.executable, "-c", ASKING, *names, **settings) as process:
            out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, err
        return out

    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            refused, offline = messages("owner/gated", "owner/name"), messages("a/b", offline=1)
        finally:
            server.shutdown()
    assert refused.count("owner/gated is gated: accept its terms") == 2
    assert refused.count("owner/name is neither on this disk nor on the hub; check the name") == 2
    assert offline.count("a/b is not on this disk, and HF_HUB_OFFLINE forbids the hub") == 2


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
