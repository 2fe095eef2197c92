# What `maxtext distill` starts from: MaxText's settings, with no model and no data.
dataset_type: hf
tokenizer_type: huggingface
steps: 200000  # The learning rate's schedule follows these, as it does in MaxText.
per_device_batch_size: 2
learning_rate: 2.0e-4
checkpoint_period: 2000
log_period: 10
