decoder_block: gemma2
vocab_size: 256128
base_emb_dim: 4608
base_mlp_dim: 36864
base_num_decoder_layers: 23  # Pairs of blocks.
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
mlp_activations: [gelu, linear]
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
sliding_window_size: 4096
attn_logits_soft_cap: 50.0
final_logits_soft_cap: 30.0
use_post_attn_norm: true
use_post_ffw_norm: true
