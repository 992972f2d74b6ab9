"""Post-training for language models. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Cancelled", "Completion", "Example", "Examples", "Group", "GrpoLoss", "InputError", "Model",
    "Prompts", "RankError", "Rewards", "Source", "Trainer", "assign_advantages", "evaluate",
    "learning_rate", "load_recipe", "tool_schema", "train",
]  # fmt: skip

if TYPE_CHECKING:
    from treadle.base.errors import InputError, RankError
    from treadle.data.sets import Examples, Prompts
    from treadle.engine import (
        Cancelled,
        Completion,
        Example,
        Group,
        GrpoLoss,
        Model,
        Trainer,
        assign_advantages,
        evaluate,
        learning_rate,
    )
    from treadle.model.source import Source
    from treadle.recipe.loading import load_recipe
    from treadle.rewards.calls import Rewards
    from treadle.rewards.tool_schema import tool_schema
    from treadle.training.launch import train
else:
    _HOMES = {
        "Examples": "data.sets",
        "Prompts": "data.sets",
        "InputError": "base.errors",
        "RankError": "base.errors",
        "Source": "model.source",
        "load_recipe": "recipe.loading",
        "Rewards": "rewards.calls",
        "tool_schema": "rewards.tool_schema",
        "train": "training.launch",
    }

    def __getattr__(name: str) -> object:
        """Imports a name when it is first used, since the engine brings in torch."""
        if name not in __all__:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(importlib.import_module(f"treadle.{_HOMES.get(name, 'engine')}"), name)
