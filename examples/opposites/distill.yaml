# A base model learns to answer from its instruction-tuned kin. docs/distill.md walks through it.
task: distill
output: ../../runs/opposites-distill
model: {path: HuggingFaceTB/SmolLM2-135M}
data:
  path: train.csv
  eval_path: test.csv
  columns: {user: Question}
  chat_template: chatml.jinja
train: {steps: 20, batch_size: 4, eval_on_start: true}
optimizer: {lr: 1e-4}
distill: {teacher: HuggingFaceTB/SmolLM2-135M-Instruct, max_completion_length: 16}
