# What `maxtext rl` starts from: MaxText's settings, with no model.
use_grpo: true
steps: -1  # As many as num_batches, num_epoch and rl.num_iterations take.
learning_rate: 3.0e-6
learning_rate_final_fraction: 0.0
adam_b2: 0.99
gradient_clipping_threshold: 0.1
max_prefill_predict_length: 256
max_target_length: 1024
decode_sampling_temperature: 0.9
decode_sampling_top_k: 50
decode_sampling_nucleus_p: 1.0
dataset_type: hf
dataset_name: openai/gsm8k
eval_dataset_name: openai/gsm8k
eval_split: test
train_data_columns: ["prompt"]
eval_data_columns: ["prompt"]
data_shuffle_seed: 42
eval_interval: 10  # If there are held-out prompts.
log_period: 20
checkpoint_period: 50
max_num_checkpoints_to_keep: 10
