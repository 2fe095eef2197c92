base_config: gpu/benchmark.yml
model_name: llama2-7b
per_device_batch_size: 4
max_target_length: 4096
attention: cudnn_flash_te
remat_policy: minimal_with_context
scan_layers: false
async_checkpointing: false
