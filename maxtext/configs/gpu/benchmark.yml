# What the files in models/ share: a short run on random tokens, to time a model on GPUs.
run_name: gpu_train_test
hardware: gpu
dataset_type: synthetic
steps: 30
enable_checkpointing: false
use_iota_embed: true
