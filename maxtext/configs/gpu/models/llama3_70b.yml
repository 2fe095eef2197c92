base_config: gpu/benchmark.yml
model_name: llama3-70b
per_device_batch_size: 4
max_target_length: 8192
attention: cudnn_flash_te
reuse_example_batch: 1
