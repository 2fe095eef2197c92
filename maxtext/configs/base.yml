# The default of every key. `maxtext --help=KEY` says what each means.
# They are MaxText's, but for those marked; some keys are ours alone.

# The run
run_name: ""
base_output_directory: ""
steps: 150001
per_device_batch_size: 12.0
gradient_accumulation_steps: 1
global_batch_size: 0
use_tunix_gradient_accumulation: true
max_target_length: 2048
init_weights_seed: 0
model_name: "default"
override_model_config: false

# Code of your own
custom_job: ""
custom_options: {}

# Data
dataset_type: "tfds"
train_files: ""
eval_files: ""
eval_fraction: 0.0
text_documents: "file"
dataset_path: ""
dataset_name: "c4/en:3.1.0"
eval_dataset_name: "c4/en:3.1.0"
train_split: "train"
eval_split: "validation"
grain_train_files: ""
grain_eval_files: ""
grain_file_type: "arrayrecord"
hf_path: ""
hf_name: ""
hf_data_dir: ""
hf_train_files: ""
hf_eval_files: ""
hf_eval_split: ""
hf_access_token: ""
train_data_columns: ["text"]
eval_data_columns: ["text"]
tokenize_train_data: true
tokenize_eval_data: true
train_tokenizer: false
max_documents: 0
data_cache_dir: ""
stream_data: false
stream_window: 16
stream_changed_files: false
stream_cache_gb: 10.0
num_epoch: 1
enable_data_shuffling: true
data_shuffle_seed: 0
packing: true
use_truncation: false  # MaxText: true
reuse_example_batch: 0
restart_data: false
grain_worker_count: 1
grain_num_threads: 64  # MaxText: 16, which is too few for a cache in a bucket.

# Tokenizer (recorded in our checkpoints)
tokenizer_type: "sentencepiece"
tokenizer_path: ""
add_bos: true
add_eos: true
chat_template: ""
chat_template_path: ""
parallel_threads: false

# Architecture (recorded in our checkpoints)
decoder_block: "llama2"
vocab_size: 32000
base_emb_dim: 2048
base_mlp_dim: 7168
base_num_decoder_layers: 16
base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 128
global_parameter_scale: 1
mlp_activations: ["silu", "linear"]
normalization_layer_epsilon: 1.0e-5
logits_via_embedding: false
normalize_embedding_logits: true
tied_head_dtype: ""
fused_qkv: false
use_qk_norm: false
attention_bias: false
fold_query_scale: null
trainable_position_size: -1
rope_type: "default"
rope_use_scale: true
rope_scaling: ""
rope_scaling_factor: 8.0
rope_original_length: 8192
rope_low_freq_factor: 1.0
rope_high_freq_factor: 4.0
rope_linear_scaling_factor: 1.0
rope_factor: 40
original_max_position_embeddings: 4096
max_position_embeddings: 163840
beta_fast: 32
beta_slow: 1
rope_truncate: true
rope_interleave: true
rope_attention_scaling: false
rope_attention_factor: null
rope_min_timescale: 1
rope_max_timescale: 10000
attention_type: "global"
sliding_window_size: 0
layer_types: []
inhomogeneous_layer_cycle_interval: 1
partial_rotary_factor: 1.0
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
gdn_conv_kernel_dim: 4
gdn_conv_activation: silu
use_qk_norm_in_gdn: true
gdn_split_projections: false
local_rope_max_timescale: -1
scale_local_rope: null
query_pre_attn_scalar: 0
attn_logits_soft_cap: 0.0
final_logits_soft_cap: 0.0
qkvo_bias: false
attention_sink: false
use_post_attn_norm: false
use_post_ffw_norm: false
scale_embedding: false
norm_adds_one: false
mlp_activations_limit: -1.0
swiglu_alpha: 1.702
num_experts: 1
num_experts_per_tok: 1
base_moe_mlp_dim: -1
renormalize_routing: null
norm_topk_prob: false
mlp_only_layers: []
routed_bias: false
mlp_bias: false
routed_score_func: ""
routed_scaling_factor: 1.0
n_routing_groups: -1
topk_routing_group: -1
shared_experts: 0
shared_expert_dim: -1
first_num_dense_layers: 0
q_lora_rank: 0
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
mscale: 1.0
latent_norm_epsilon: null
embedding_multiplier: 1.0
attention_multiplier: null
residual_multiplier: 1.0
logits_scaling: 1.0

# LoRA (recorded in our checkpoints)
lora.enable_lora: false
lora.lora_rank: 0
lora.lora_alpha: 0.0
lora.train_embeddings: false
lora.lora_module_path: ""
lora.lora_weight_qtype: null
lora.lora_tile_size: null

# Stored adapters
lora.lora_restore_path: ""
lora.keep_base: "auto"

# Training a mixture of experts
load_balance_loss_weight: 0.0
routed_bias_update_rate: 0.0
sparse_matmul: true
capacity_factor: -1.0

# Computation
attention: "autoselected"
dtype: "auto"  # MaxText: bfloat16
weight_dtype: "float32"
logits_dot_in_fp32: false
matmul_precision: "default"
quantization: ""
remat_policy: "auto"  # MaxText: full
scan_layers: true
use_iota_embed: false
enable_dropout: true
dropout_rate: 0.0
enable_nnx: true
pure_nnx: true
pure_nnx_decoder: true
jax_cache_dir: "~/jax_cache"
compile_xla_flags: ""
compiled_trainstep_file: ""
deterministic: false

# For remat_policy=custom
decoder_layer_input: "device"
context: "remat"
query_proj: "remat"
key_proj: "remat"
value_proj: "remat"
qkv_proj: "remat"
out_proj: "remat"
query_wa_proj: "remat"
kv_wa_proj: "remat"
mla_q: "remat"
mla_kv: "remat"
mlpwi: "remat"
mlpwi_0: "remat"
mlpwi_1: "remat"
mlpwo: "remat"
moe_mlpwi_0: "remat"
moe_mlpwi_1: "remat"
moe_mlpwo: "remat"

# Tiles of the TPU's attention kernel. MaxText: 512
sa_block_q: 0
sa_block_kv: 0
sa_block_kv_compute: 0
sa_block_q_dkv: 0
sa_block_kv_dkv: 0
sa_block_kv_dkv_compute: 0
sa_block_q_dq: 0
sa_block_kv_dq: 0

# Optimizer
opt_type: "adamw"
learning_rate: 3.0e-5
lr_schedule_type: "cosine"
wsd_decay_steps_fraction: 0.1
wsd_decay_style: "linear"
learning_rate_schedule_steps: -1
warmup_steps_fraction: 0.1
learning_rate_final_fraction: 0.1
gradient_clipping_threshold: 1.0
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-8
adam_eps_root: 0.0
adam_weight_decay: 0.1
adamw_mask: []
mu_dtype: ""
muon_beta: 0.95
muon_weight_decay: 0
muon_consistent_rms: null
skip_step_on_spikes: false
skip_step_interval: 128
skip_step_scaling_factor: 6.0
trainable_parameters_mask: []
grad_dtype: "float32"
z_loss_multiplier: 0.0
optimizer_memory_host_offload: false
shard_optimizer_over_data: false

# Evaluation
eval_interval: -1
eval_start_step: 0
eval_steps: -1
eval_per_device_batch_size: 0.0
target_eval_loss: 0.0
eval_at_ends: null
early_stopping_patience: 0
early_stopping_min_delta: 0.0
keep_best_checkpoint: true

# Checkpoints
enable_checkpointing: true
checkpoint_period: 10000
checkpoint_period_seconds: 0
enable_autocheckpoint: false
save_checkpoint_on_start: true
save_checkpoint_on_completion: true
async_checkpointing: true
max_num_checkpoints_to_keep: null
checkpoint_storage_use_ocdbt: true
checkpoint_storage_use_zarr3: true
load_parameters_path: ""
load_full_state_path: ""

# Devices
hardware: ""  # MaxText: "tpu"
ici_data_parallelism: 1
ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 1
ici_context_parallelism: 1
ici_tensor_parallelism: 1
ici_expert_parallelism: 1
ici_pipeline_parallelism: 1
ici_diloco_parallelism: 1
dcn_data_parallelism: -1
dcn_fsdp_parallelism: 1
dcn_fsdp_transpose_parallelism: 1
dcn_context_parallelism: 1
dcn_tensor_parallelism: 1
dcn_expert_parallelism: 1
dcn_pipeline_parallelism: 1
dcn_diloco_parallelism: 1
num_slices: -1
sharding_tolerance: 0.02
shardy: true
skip_jax_distributed_system: false
jax_distributed_initialization_timeout: 300
stall_timeout_seconds: -1
compile_topology: ""
compile_topology_num_slices: -1

# Pipeline parallelism
num_layers_per_pipeline_stage: 1
num_pipeline_repeats: -1
pipeline_parallel_layers: -1
num_pipeline_microbatches: -1

# DiLoCo
enable_diloco: false
diloco_sync_period: 36
diloco_outer_lr: 0.3
diloco_outer_momentum: 0.9
enable_streaming_diloco: false
num_diloco_fragments: null
use_sequential_layers: false
num_communication_overlapping_steps: 0
communication_overlapping_alpha: 0.0

# Reporting
metrics_file: ""
gcs_metrics: false
save_config_to_gcs: false
enable_tensorboard: true
enable_wandb: false
wandb_project_name: "maxtext"
wandb_run_name: ""
enable_goodput_recording: false
monitor_goodput: false
goodput_upload_interval_seconds: 30
log_period: 100
log_config: true
debug_sharding: false
profiler: ""
skip_first_n_steps_for_profiler: 1
profiler_steps: 5

# For `maxtext sft`
use_sft: false
sft_train_on_completion_only: false
automatic_sizes: []
train_on_joined_threads: false

# For `maxtext dpo` and `maxtext rl`
reference_parameters_path: ""

# For `maxtext dpo`
use_dpo: false
dpo.algo: "dpo"
dpo.dpo_beta: 0.1
dpo.dpo_label_smoothing: 0.0
dpo.orpo_lambda: 0.1
dpo.orpo_nll_mean: "token"
dpo.max_prompt_length: null
dpo.precompute_reference: false

# For `maxtext rl`
use_grpo: false
batch_size: 1
num_batches: 4
train_fraction: 1.0
train_micro_batch_size: -1
rollout_micro_batch_size: -1
hf_subset: "main"
data_template_path: ""
dataset_processor_path: ""
num_test_batches: 5
eval_batch_size: -1
test_batch_start_index: 0
eval_sampling_strategy: "greedy"
num_eval_passes: 1
eval_mode: "pass"
rl.num_generations: 2
rl.num_iterations: 1
rl.grpo_beta: 0.08
rl.grpo_epsilon: 0.2
rl.epsilon_high: null
rl.loss_algo: "grpo"
rl.loss_agg_mode: "sequence-mean-token-mean"
rl.scale_rewards: "group"
rl.advantage_epsilon: 1.0e-6
rl.kl_bias_correction: false
rl.mask_truncated_completions: false
rl.overlong_buffer: 0
rl.latency_reward: 0.0
rl.latency_reward_cap: 0.2
reward_functions_path: ""
reward_functions: ""
reward_weights: []
reward_exact_answer: 1.0
reward_white_space_format_match: 1.0
penalty_incorrect_answer: 0.0
reward_exact_format_match: 0.1
reward_partial_format_match: 0.0
penalty_incorrect_format: 0.0
reasoning_start_token: "<reasoning>"
reasoning_end_token: "</reasoning>"
reasoning_start_token_in_prompt: false
solution_start_token: "<answer>"
solution_end_token: "</answer>"

# For `maxtext distill` and `maxtext teacher-logits`
student_overrides: {}
teacher_overrides: {}
distill_alpha: 0.5
distill_alpha_end: null
distill_alpha_schedule: "constant"
distill_temperature: 1.0
distill_temperature_end: null
distill_temperature_schedule: "constant"
distill_beta: 0.0
distill_beta_end: null
distill_beta_schedule: "constant"
distill_layer_indices: null
distill_feature_loss_type: "cosine"
offline_data_dir: ""
top_k: 128

# Files for `maxtext score`, `generate` and `eval`
input_file: ""
output_file: ""
overwrite_output: false

# For `maxtext eval`, with lm-evaluation-harness
tasks: []
task_include_path: ""
num_fewshot: null
task_limit: 0

# For `maxtext generate` and `chat`
prompt: "I love to"
use_chat_template: false
system_prompt: ""
max_new_tokens: 256
decode_sampling_strategy: "greedy"
decode_sampling_temperature: 1.0
decode_sampling_top_k: 0
decode_sampling_nucleus_p: -1
stop_strings: null
stop_tokens: null
num_return_sequences: 1
max_num_seqs: null
decode_weight_dtype: ""
fork_threads: true
force_conclusion: false
max_prefill_predict_length: 64
sample_after_training: false

# For `maxtext export`
output_dir: ""
export_format: "huggingface"
export_dtype: ""
export_shard_bytes: 5000000000
