# The text model alone. On text, its rotary embedding is the plain one.
decoder_block: qwen3_5
base_emb_dim: 2048
base_moe_mlp_dim: 512
base_num_decoder_layers: 40
inhomogeneous_layer_cycle_interval: 4
base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
gdn_num_value_heads: 32
vocab_size: 248320
num_experts: 256
num_experts_per_tok: 8
norm_topk_prob: true
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000000
partial_rotary_factor: 0.25
enable_dropout: false
