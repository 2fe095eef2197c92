# Fine-tunes a small chat model on a CPU: see docs/threads.md.
run_name: threads
load_parameters_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_type: files
train_files: train.jsonl
eval_files: held_out.jsonl
parallel_threads: true
max_target_length: 384
per_device_batch_size: 1
learning_rate: 2.0e-4
adamw_mask: [norm]
dtype: float32
remat_policy: none
eval_interval: 10
checkpoint_period: 10
max_num_checkpoints_to_keep: 1
save_checkpoint_on_start: false
