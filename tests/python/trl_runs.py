"""A few steps of one of TRL's trainers, with the settings that treadle has by default."""

import datasets
import pytest
import transformers
from samples import read_jsonl

LR = 3e-3
SETTINGS = {
    "output_dir": "trl",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def logs_of(kind, settings, rows, **more):
    trainer = kind(
        model=transformers.AutoModelForCausalLM.from_pretrained("base"),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("base"),
        **more,
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def assert_same_steps(run, expected, keys=("loss", "grad_norm"), tolerance=1e-3):
    actual = read_jsonl(f"{run}/metrics.jsonl")
    assert len(actual) == len(expected) == 3
    for key in keys:
        wanted = pytest.approx([line[key] for line in expected], rel=tolerance, abs=tolerance / 100)
        assert [line[key] for line in actual] == wanted, key
