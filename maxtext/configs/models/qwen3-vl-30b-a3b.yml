# The text model alone. On text, its rotary embedding is the plain one.
decoder_block: qwen3_moe
base_emb_dim: 2048
base_moe_mlp_dim: 768
base_num_decoder_layers: 48
base_num_query_heads: 32
base_num_kv_heads: 4
head_dim: 128
vocab_size: 151936
num_experts: 128
num_experts_per_tok: 8
norm_topk_prob: true
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 5000000
use_qk_norm: true
enable_dropout: false
scan_layers: false
