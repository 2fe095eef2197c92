# What `maxtext sft` starts from: MaxText's settings, with no model. default_data.py has its data.
use_sft: true
sft_train_on_completion_only: true
learning_rate: 2.0e-5
steps: -1  # As many as num_epoch takes. MaxText: 150001
dataset_type: hf
train_data_columns: ["messages"]
eval_data_columns: ["messages"]
use_truncation: true
