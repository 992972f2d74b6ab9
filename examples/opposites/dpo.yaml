# DPO on pairs of a short and a long answer. docs/dpo.md walks through it.
task: dpo
output: ../../runs/opposites-dpo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: pairs.csv, eval_path: test_pairs.csv}
train: {epochs: 1, batch_size: 4, eval_on_start: true}
optimizer: {lr: 5e-5}
dpo: {loss_type: [sigmoid, sft]}
