decoder_block: gemma3
vocab_size: 262144
base_emb_dim: 3840
base_mlp_dim: 15360
base_num_decoder_layers: 48
base_num_query_heads: 16
base_num_kv_heads: 8
head_dim: 256
mlp_activations: [gelu, linear]
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
rope_linear_scaling_factor: 8.0
rope_max_timescale: 1000000
sliding_window_size: 1024
local_rope_max_timescale: 10000
use_post_attn_norm: true
use_post_ffw_norm: true
