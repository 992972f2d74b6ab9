"""The public Python names: each argument means what it says, or is refused."""

import copy
import json
from pathlib import Path

import pytest
import treadle
from samples import LLAMA, sft_recipe, write_jsonl
from treadle import InputError

pytestmark = pytest.mark.quick


@pytest.fixture
def source(cli):
    return treadle.Source(config=LLAMA)


def test_a_source_checks_its_arguments_as_a_recipe_does(source, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    source.export(source.load(), "~/model")
    assert treadle.Source("model", init="Random").random
    with pytest.raises(InputError, match=r"model\.init='scratch'"):
        treadle.Source("model", init="scratch")
    with pytest.raises(InputError, match="'END' is not one of the model's tokens"):
        _ = treadle.Source("model", stop_tokens="END").stop_tokens


def test_data_takes_slices_and_refuses_a_length_that_is_none(source):
    path = write_jsonl("rows.jsonl", [{"text": text} for text in ("a", "bb", "ccc")])
    data = treadle.Examples(path=path, source=source)
    assert [len(row.ids) for row in data[1:]] == [3, 4]
    with pytest.raises(InputError, match="max_length=-1"):
        treadle.Examples(path, source, max_length=-1)


def test_rewards_refuse_groups_of_other_prompts(source):
    rows = [{"prompt": text, "answer": text} for text in "ab"]
    data = treadle.Prompts(write_jsonl("rows.jsonl", rows), source)
    rewards = treadle.Rewards("exact_match", source, columns=data.columns)
    groups = [treadle.Group(prompt.ids, [treadle.Completion(prompt.ids)]) for prompt in data]
    assert rewards.score(data[:], groups).values == [[1, 1]]
    for wrong in (groups[::-1], groups[:1]):
        with pytest.raises(InputError, match="sort them by their index"):
            rewards.score(data[:], wrong)


def test_an_edit_that_would_be_lost_is_refused():
    example = treadle.Example([1, 2, 3])
    with pytest.raises(TypeError, match="assign a whole new list"):
        example.labels[1] = -100
    with pytest.raises(TypeError, match="assign a whole new list"):
        treadle.Completion([1]).ids.append(2)
    example.labels += [4]
    own = copy.deepcopy(example.ids)
    own.append(5)
    assert (json.dumps(example.labels), own, example.ids) == (
        "[1, 2, 3, 4]",
        [1, 2, 3, 5],
        [1, 2, 3],
    )
    with pytest.raises(AttributeError, match="make another"):
        treadle.GrpoLoss(beta=0.1).beta = 0


def test_train_checks_a_recipe_that_was_edited(cli):
    recipe = treadle.load_recipe(sft_recipe(), "train.steps=3")
    assert recipe.train.steps == 3
    recipe.train.epochs = 0.5
    with pytest.raises(InputError, match="not both"):
        treadle.train(recipe)
    with pytest.raises(InputError, match="what load_recipe returns"):
        treadle.train(["recipe.yaml"])
    assert not Path("run").exists()
