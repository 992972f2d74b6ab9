"""Teaches a tiny model to reverse numbers: SFT on sloppy examples, then GRPO on the answer."""

import argparse
import json
from collections.abc import Sequence

from treadle.cli import guarded
from treadle.recipe.loading import load_recipe
from treadle.training.launch import train


def _run(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m treadle.quickstart", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="other seeds get folders of their own")
    seed = parser.parse_args(argv).seed
    suffix = f"-seed{seed}" if seed else ""
    sft, grpo = (f"runs/quickstart-{task}{suffix}" for task in ("sft", "grpo"))
    recipes = [
        load_recipe("quickstart-sft", [f"train.seed={seed}", f"output={sft}"]),
        load_recipe(
            "quickstart-grpo", [f"train.seed={seed}", f"output={grpo}", f"model.path={sft}/model"]
        ),
    ]
    model = [train(recipe) for recipe in recipes][-1]
    steps = [json.loads(line) for line in (model.parent / "metrics.jsonl").read_text().splitlines()]
    print(f"The trained model is in {grpo}/model.")
    print(f"Held-out accuracy before GRPO: {steps[0]['initial_eval_reward']:.1%}")
    print(f"Held-out accuracy after GRPO:  {steps[-1]['eval_reward']:.1%}")


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _run(argv))


if __name__ == "__main__":
    raise SystemExit(main())
