# What the bare `maxtext train` runs: a byte-level model, on the source of Python's own library.
# Try your own text with `maxtext train demo.yml train_files=my.txt`.
run_name: "demo_{data}"
model_name: demo
dataset_type: files
train_files: "{python_library}/*.py"
tokenizer_type: bytes
num_epoch: 1000000  # However short the text, the run ends by its steps.

steps: 250
per_device_batch_size: 8
max_target_length: 256
learning_rate: 0.004
dtype: float32
remat_policy: none
scan_layers: false
checkpoint_period: 100
save_checkpoint_on_start: false
log_period: 25
log_config: false

sample_after_training: true
prompt: ""
decode_sampling_strategy: weighted
decode_sampling_temperature: 0.7
