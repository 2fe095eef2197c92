decoder_block: gpt3
base_emb_dim: 12288
base_mlp_dim: 49152
base_num_decoder_layers: 96
base_num_query_heads: 96
base_num_kv_heads: 96
head_dim: 128
vocab_size: 50304
mlp_activations: [gelu]
fused_qkv: true
trainable_position_size: 16384
logits_via_embedding: true
normalize_embedding_logits: false
use_iota_embed: true
enable_dropout: false
opt_type: adam_pax

# The data and the goal of MLPerf's benchmark.
dataset_path: gs://mlperf-llm-public2
dataset_name: c4/en:3.0.4
eval_dataset_name: c4/en:3.0.5
eval_per_device_batch_size: 1
target_eval_loss: 2.69
