base_config: gpu/benchmark.yml
model_name: mixtral-8x7b
per_device_batch_size: 12
max_target_length: 4096
attention: cudnn_flash_te
remat_policy: minimal_with_context
scan_layers: false
