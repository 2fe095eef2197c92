# Distillation on conversations, or on trees of tokens.
base_config: distillation.yml
use_sft: true
sft_train_on_completion_only: true
train_data_columns: ["messages"]
eval_data_columns: ["messages"]
use_truncation: true
