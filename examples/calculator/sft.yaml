task: sft
output: ../../runs/calculator-sft
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: ../../runs/calculator-data/sft.jsonl, chat_template: chat.jinja}
train: {steps: 8, batch_size: 4}
optimizer: {lr: 1e-4}
