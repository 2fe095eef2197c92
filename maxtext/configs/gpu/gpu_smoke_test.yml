# Ten steps of a tiny model on random tokens, to see that GPUs train at all.
hardware: gpu
dataset_type: synthetic
steps: 10
per_device_batch_size: 2
max_target_length: 1024
attention: dot_product

base_emb_dim: 8
base_mlp_dim: 32
base_num_decoder_layers: 8
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
