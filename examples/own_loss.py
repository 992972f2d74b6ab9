"""SimPO (Meng, Xia and Chen, 2024), a preference loss with no reference, as a loss of your own.

It starts from the quickstart's model: run `treadle train quickstart-sft` first.
"""

import torch
import treadle


def simpo(logprobs: list[torch.Tensor]) -> torch.Tensor:
    chosen, rejected = torch.stack([answer.mean() for answer in logprobs]).view(-1, 2).T
    return -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 1).mean()


source = treadle.Source("runs/quickstart-sft")
data = treadle.Examples("task:reverse/train", source)
trainer = treadle.Trainer(model := source.load())
for step in range(30):
    rows = []
    for right in data[32 * step : 32 * step + 32]:  # The wrong answer stops a digit early.
        wrong = (field[:-2] + field[-1:] for field in (right.ids, right.labels))
        rows += [right, treadle.Example(*wrong)]
    trainer.forward_backward_custom(rows, simpo)
    print(f"step {step + 1}  loss {trainer.optim_step(lr=1e-3).loss:.3f}")
source.export(model, "runs/own-loss")
