# The text model alone. On text, its rotary embedding is the plain one.
decoder_block: qwen3_5
base_emb_dim: 4096
base_moe_mlp_dim: 1024
base_num_decoder_layers: 60
inhomogeneous_layer_cycle_interval: 4
base_num_query_heads: 32
base_num_kv_heads: 2
head_dim: 256
gdn_num_value_heads: 64
vocab_size: 248320
num_experts: 512
num_experts_per_tok: 10
norm_topk_prob: true
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000000
partial_rotary_factor: 0.25
enable_dropout: false
