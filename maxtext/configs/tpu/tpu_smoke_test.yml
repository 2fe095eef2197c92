# Ten steps of a tiny model on random tokens, to see that TPUs train at all.
hardware: tpu
dataset_type: synthetic
steps: 10
per_device_batch_size: 1
async_checkpointing: false

base_emb_dim: 32
base_mlp_dim: 32
base_num_decoder_layers: 8
base_num_query_heads: 8
base_num_kv_heads: 8
head_dim: 128
