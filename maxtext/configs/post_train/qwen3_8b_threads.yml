# ThreadWeaver's recipe: Qwen3-8B on reasoning traces with parallel threads. Add the weights, the
# data and a name:
#   maxtext sft post_train/qwen3_8b_threads.yml load_parameters_path=Qwen/Qwen3-8B \
#     'train_files=traces/*.parquet' run_name=threads
base_config: sft.yml
model_name: qwen3-8b
dataset_type: files
train_data_columns: ["qwen_text"]
eval_data_columns: ["qwen_text"]
parallel_threads: true
max_target_length: 40960
num_epoch: 8
data_shuffle_seed: 42

# One trace to a row, as published. With packing=True and global_batch_size=48, a step has about as
# many traces, in fewer rows.
packing: false
global_batch_size: 128
# Four devices share each row. The weights are sharded over a TPU slice, or over the GPUs of one
# host: dcn_fsdp_parallelism shards them across hosts too.
ici_context_parallelism: 4
per_device_batch_size: 0.25

learning_rate: 1.0e-5
warmup_steps_fraction: 0.05
learning_rate_final_fraction: 0.0
adam_weight_decay: 1.0e-4
adamw_mask: [attention_layer_norm]

checkpoint_period: 20
max_num_checkpoints_to_keep: 2
save_checkpoint_on_start: false
