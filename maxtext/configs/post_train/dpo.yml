# What `maxtext dpo` starts from: MaxText's settings, with no model. default_data.py has its data.
use_dpo: true
learning_rate: 5.0e-7
gradient_clipping_threshold: 10.0
per_device_batch_size: 2
max_target_length: 512
steps: -1  # As many as num_epoch takes. MaxText: 10
dataset_type: hf
train_data_columns: ["chosen", "rejected"]
eval_data_columns: ["chosen", "rejected"]
use_truncation: true
