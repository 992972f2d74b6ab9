task: grpo
output: ../../runs/calculator-grpo
model: {path: ../../runs/calculator-sft}
data:
  path: ../../runs/calculator-data/train.jsonl
  eval_path: ../../runs/calculator-data/test.jsonl
train: {steps: 10, batch_size: 4, eval_on_start: true}
optimizer: {lr: 1e-5}
grpo:
  tools: [tools.py:calculate]
  reward: [tools.py:correct]
  max_completion_length: 96
  num_generations_eval: 1
