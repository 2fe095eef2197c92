# A student of 13 million parameters for SmolLM2-135M, on the source of Python's own library.
# The teacher is not named here, so `maxtext train` runs the same student without one.
dataset_type: files
train_files: "{python_library}/[a-s]*.py"
eval_files: "{python_library}/[t-z]*.py"
tokenizer_type: huggingface
tokenizer_path: HuggingFaceTB/SmolLM2-135M
add_bos: false
vocab_size: 49152

base_emb_dim: 128
base_mlp_dim: 384
base_num_decoder_layers: 4
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 64
dtype: float32
remat_policy: none

steps: 201
per_device_batch_size: 4
max_target_length: 256
learning_rate: 0.004
eval_interval: 25
eval_steps: 16
checkpoint_period: 50
