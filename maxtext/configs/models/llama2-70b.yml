decoder_block: llama2
base_emb_dim: 8192
base_mlp_dim: 28672
base_num_decoder_layers: 80
base_num_query_heads: 64
base_num_kv_heads: 8
head_dim: 128
vocab_size: 32000
