"""Whole modules and single rows that train beside adapters, judged by peft."""

import peft
import pytest
import torch
from ranks import Case, layout_of, rows_of
from tiny_models import (
    assert_scores_match,
    export,
    load,
    make_peer,
    peer_logprobs,
    random_ids,
    reload_in_transformers,
    tensors_in,
)
from treadle import _engine

pytestmark = pytest.mark.quick
TOKENS = [3, 17, 40, 41]
KINDS = {
    "rows": ([], TOKENS),
    "tables": (["embed_tokens", "lm_head"], []),
    "some": (["norm", "o_proj"], TOKENS),
}


def tuning_of(kind):
    modules, tokens = KINDS[kind]
    return _engine.Tuning(lora=_engine.Lora(rank=2, modules_to_save=modules), trained_tokens=tokens)


def batch(step):
    return [ids + TOKENS for ids in random_ids([12, 7], step)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tied", [False, True])
def test_three_steps_equal_pefts_and_merge_into_the_same_model(kind, tied, tmp_path):
    (base := make_peer("llama", tie_word_embeddings=tied)).save_pretrained(tmp_path)
    model = load(tmp_path, tuning=tuning_of(kind))
    model.save_adapters(tmp_path / "first")
    peer = peft.PeftModel.from_pretrained(
        reload_in_transformers(tmp_path), tmp_path / "first", is_trainable=True
    ).eval()
    trained = [p for p in peer.parameters() if p.requires_grad]
    assert sum(p.numel() for p in trained) == model.info.num_trainable
    optimizer = torch.optim.AdamW(trained, 1e-2, eps=1e-4, weight_decay=0)
    trainer = _engine.Trainer(model, max_grad_norm=0, eps=1e-4)
    for step in range(3):
        trainer.forward_backward([_engine.Example(ids) for ids in batch(step)])
        trainer.optim_step(1e-2)
        (-torch.cat([peer_logprobs(peer, ids) for ids in batch(step)]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_scores_match(peer, model)

    groups = list(model.sample([TOKENS], n=8, max_tokens=12))
    assert model.score_completions(groups) == [[c.logprobs for c in groups[0].completions]]
    assert model.score_completions(groups, with_adapters=False) == load(tmp_path).score_completions(
        groups
    )
    model.save(tmp_path / "merged")
    assert_scores_match(reload_in_transformers(tmp_path / "merged"), model)
    peer.save_pretrained(tmp_path / "pefts")
    export(tmp_path, tmp_path / "theirs", _engine.Tuning(adapter=tmp_path / "pefts"))
    assert_scores_match(peer, load(tmp_path / "theirs"))
    assert_scores_match(base, load(tmp_path))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["tp=2 pp=2", "dp=2 fsdp=1 pp=2"])
def test_a_layout_trains_and_samples_as_one_process_does(kind, layout, tmp_path):
    make_peer("llama", tie_word_embeddings=kind != "tables").save_pretrained(tmp_path)
    case = Case(tmp_path, tuning_of(kind))

    def work(model, folder):
        trainer = _engine.Trainer(model, eps=1e-4, recompute="full")
        for step in range(2):
            trainer.forward_backward([*rows_of([20, 9, 14], step), _engine.Example(TOKENS)])
            trainer.optim_step(1e-2)
            groups = list(model.sample([TOKENS], n=2, max_tokens=4))
        model.save(tmp_path / folder)
        return [c.logprobs for group in groups for c in group.completions]

    expected = work(case.load(), "one")
    found = case.run(layout_of(layout), lambda model, _: work(model, "many"))[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        tensors_in(tmp_path / "many"), tensors_in(tmp_path / "one"), atol=1e-4, rtol=0
    )


def test_what_cannot_be_honoured_is_refused(tmp_path):
    (base := make_peer("llama", tie_word_embeddings=True)).save_pretrained(tmp_path)
    with pytest.raises(_engine.InputError, match="modules_to_save has mlp"):
        load(tmp_path, tuning=_engine.Tuning(lora=_engine.Lora(modules_to_save=["mlp"])))
    load(tmp_path, tuning=_engine.Tuning(lora=_engine.Lora())).save_adapters(tmp_path / "plain")
    with pytest.raises(_engine.InputError, match=r"as model\.new_tokens asks"):
        load(tmp_path, tuning=_engine.Tuning(adapter=tmp_path / "plain", trained_tokens=[3]))
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        peft.get_peft_model(base, config).save_pretrained(tmp_path / "apart")
    with pytest.raises(_engine.InputError, match="the embedding and the head apart"):
        load(tmp_path, tuning=_engine.Tuning(adapter=tmp_path / "apart"))
