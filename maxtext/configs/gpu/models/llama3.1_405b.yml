base_config: gpu/benchmark.yml
model_name: llama3.1-405b
steps: 10
per_device_batch_size: 1
max_target_length: 4096
async_checkpointing: false
