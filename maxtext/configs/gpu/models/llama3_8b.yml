base_config: gpu/benchmark.yml
model_name: llama3-8b
per_device_batch_size: 12
max_target_length: 8192
attention: cudnn_flash_te
remat_policy: minimal_with_context
reuse_example_batch: 1
