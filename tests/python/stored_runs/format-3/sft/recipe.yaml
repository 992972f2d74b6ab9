task: sft
output: .
model:
  path: null
  init: random
  config:
    first_k_dense_replace: 0
    hidden_size: 4
    index_head_dim: 4
    index_n_heads: 2
    index_topk: 16
    indexer_types:
    - full
    initializer_range: 0.3
    intermediate_size: 8
    kv_lora_rank: 4
    model_type: glm_moe_dsa
    moe_intermediate_size: 4
    n_routed_experts: 2
    num_attention_heads: 1
    num_experts_per_tok: 1
    num_hidden_layers: 1
    num_key_value_heads: 1
    q_lora_rank: 4
    qk_nope_head_dim: 2
    qk_rope_head_dim: 2
    tie_word_embeddings: true
    v_head_dim: 4
  lora: null
  adapter: null
  mtp_loss_weight: 0.0
  indexer_loss_weight: 0.1
  indexer_loss: sparse
  balance_loss_weight: 0.0
  router_bias_rate: 0.01
  dtype: auto
  export_dtype: null
data:
  path: ../chats.jsonl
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
  batch_size: 3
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
  reward: []
  reward_weights: null
  reward_timeout: 60.0
  scale_rewards: group
  num_generations: 8
  num_generations_eval: null
  max_completion_length: 256
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop_tokens: []
  beta: 0.0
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
