base_config: gpu/benchmark.yml
model_name: mixtral-8x7b
base_num_decoder_layers: 10
per_device_batch_size: 8
max_target_length: 4096
attention: cudnn_flash_te
remat_policy: full
