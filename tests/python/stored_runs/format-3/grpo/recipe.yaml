task: grpo
output: .
model:
  path: ../base
  init: pretrained
  config: {}
  lora:
    rank: 2
    alpha: null
    targets:
    - q_proj
    - down_proj
  adapter: null
  mtp_loss_weight: 0.0
  indexer_loss_weight: 0.0
  indexer_loss: sparse
  balance_loss_weight: 0.0
  router_bias_rate: 0.0
  dtype: auto
  export_dtype: null
data:
  path: ../prompts.jsonl
  eval_path: null
  columns: {}
  skip_bad_rows: false
  max_length: null
  pack_length: null
  assistant_only_loss: true
  chat_template: null
  chat_template_kwargs: {}
  shuffle: true
train:
  steps: 4
  epochs: null
  batch_size: 2
  micro_batch_tokens: 4096
  recompute: none
  device: auto
  seed: 7
  save_every: 2
  save_total_limit: 2
  eval_every: 50
  eval_on_start: false
optimizer:
  lr: 0.05
  min_lr: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  decay_vectors: true
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 1
grpo:
  reward:
  - ../rewards.py:parity
  reward_weights: null
  reward_timeout: 60.0
  scale_rewards: group
  num_generations: 3
  num_generations_eval: null
  max_completion_length: 3
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop_tokens: []
  beta: 0.1
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: null
  importance_sampling_level: token
  mask_truncated_completions: false
  num_iterations: 1
  mini_batch_size: null
  placement: colocated
  max_staleness: 0
  rollout_micro_batch: null
  logprob_gap_every: 50
  cache_gib: null
  keep_gib: null
parallel:
  dp: 1
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  schedule: 1f1b
  layout: null
  simplify: true
  timeout: 1800.0
rollout:
  dp: 1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  cores: null
  replicas: 1
reference:
  dp: 1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  cores: null
cluster:
  gpu: null
