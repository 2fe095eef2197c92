base_config: gpu/benchmark.yml
model_name: llama2-70b
per_device_batch_size: 6
max_target_length: 4096
attention: cudnn_flash_te
async_checkpointing: false
