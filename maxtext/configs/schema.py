"""Every key that acts: its type and its meaning. The defaults are in base.yml."""

from typing import Annotated, Any, Literal

from pydantic import Field, create_model, field_validator

from maxtext.configs import post_training_keys, scale_keys
from maxtext.errors import UserError
from maxtext.keys import (
    MAX_ROWS,
    Amount,
    BelowOne,
    Count,
    Dtype,
    Fraction,
    Keys,
    Length,
    Patterns,
    Positive,
    Shards,
    Size,
    SizeOrAuto,
)
from maxtext.models import families
from maxtext.models.architecture import Architecture

Ramp = Literal["constant", "linear", "cosine"]
Place = Literal["remat", "device", "offload"]
Columns = Annotated[list[str], Field(min_length=1, max_length=3)]

AUTO = "auto"  # A value that the machine decides.


class Run(Keys):
    """The run"""

    run_name: str
    """The run's folder, which it resumes. `{data}` is the data's name. `sft` can make one up."""
    base_output_directory: str
    """Holds the runs' folders, locally or in a bucket. Empty means ./maxtext_output."""
    steps: SizeOrAuto
    """Train until so many updates are made. -1: learning_rate_schedule_steps, else num_epoch."""
    per_device_batch_size: Annotated[float, Field(gt=0, le=MAX_ROWS)]
    """Rows, or pairs, for each device in a microbatch. Below 1 needs context or tensor shards."""
    gradient_accumulation_steps: Annotated[int, Field(gt=0, le=MAX_ROWS)]
    """Microbatches in a step. Their sum is divided once, by all of their tokens."""
    global_batch_size: Annotated[int, Field(ge=0, le=16 * MAX_ROWS)]
    """Rows in a step, over all devices; the accumulation then follows from it. 0 for none."""
    use_tunix_gradient_accumulation: bool
    """Never needed: accumulated gradients are always those of the whole batch."""
    max_target_length: Length
    """Tokens in a row. For `dpo` and `rl`: in a prompt and one answer."""
    init_weights_seed: Count
    """Seeds the initial weights, dropout and stochastic rounding."""
    model_name: str
    """A packaged model file, such as llama2-7b. Your own file and arguments win over it."""
    override_model_config: bool
    """Never needed: the keys of a model file can always be overridden."""


class Custom(Keys):
    """Code of your own"""

    custom_job: str
    """A Python file that defines a subclass of JobDefinition, or FILE:CLASS. It is run."""
    custom_options: dict[str, Any]
    """Values for that class's annotated attributes, as in custom_options.gamma=2."""


Lora = create_model(  # Its keys have dots, which a class cannot spell.
    "Lora",
    __base__=Keys,
    __doc__="LoRA (recorded in our checkpoints)",
    **{  # type: ignore[call-overload]
        "lora.enable_lora": (
            bool,
            Field(description="Train only an adapter on each block's dense layers."),
        ),
        "lora.lora_rank": (
            Annotated[int, Field(ge=0, le=2**16)],
            Field(description="The rank of each adapter."),
        ),
        "lora.lora_alpha": (
            Amount,
            Field(description="Each adapter is scaled by alpha / rank. 0 takes the rank."),
        ),
        "lora.train_embeddings": (
            bool,
            Field(description="Train the embedding and the head too, as untrained tokens need."),
        ),
        "lora.lora_module_path": (
            str,
            Field(description="Adapt the matrices whose path matches this; empty for all."),
        ),
        "lora.lora_weight_qtype": (
            Literal["int8", "nf4"] | None,
            Field(description="QLoRA: keep the blocks' frozen matrices in this type."),
        ),
        "lora.lora_tile_size": (
            Size | None,
            Field(description="For QLoRA: the inputs that share a scale. null: all."),
        ),
    },
)

Adapters = create_model(
    "Adapters",
    __base__=Keys,
    __doc__="Stored adapters",
    **{  # type: ignore[call-overload]
        "lora.lora_restore_path": (
            str,
            Field(description="An adapter, PEFT's or a run of ours. It brings its own LoRA keys."),
        ),
        "lora.keep_base": (
            Literal["auto", "never", "always"],
            Field(description="Save the frozen weights. auto: once, unless they are on the hub."),
        ),
    },
)


class Computation(Keys):
    """Computation"""

    attention: Literal[
        "autoselected",
        "flash",
        "cudnn_flash_te",
        "cudnn_flash_jax",
        "dot_product",
        "cpu",
        "gpu",
        "triton",
        "tpu",
        "xla",
    ]
    """The first four take the device's best kernel. dot_product is dense; the rest name ours."""
    dtype: Literal["auto", "float32", "bfloat16"]
    """Of activations and matmuls. auto is float32 on a CPU, unless bfloat16 trains faster there."""
    weight_dtype: Dtype
    """The dtype of the stored weights. Updates to bfloat16 are rounded stochastically."""
    logits_dot_in_fp32: bool
    """Apply the head in float32, whatever dtype is."""
    matmul_precision: Literal["default", "high", "highest", "bfloat16", "float32"]
    """JAX's precision for float32 matmuls on accelerators."""
    quantization: Literal["", "int8", "fp8"]
    """Quantise the blocks' matmuls, forward and backward. Experts are rounded, but no faster."""
    remat_policy: Literal[
        "auto",
        "none",
        "minimal_with_context",
        "minimal_flash",
        "minimal",
        "save_dot_except_mlpwi",
        "save_dot_with_context_except_mlp",
        "save_dot_except_mlp",
        "save_qkv_proj",
        "save_out_proj",
        "full",
        "minimal_offloaded",
        "qkv_proj_offloaded",
        "custom",
    ]
    """What a block keeps for the backward pass, which computes the rest again: see memory.md."""
    scan_layers: bool
    """Stack the blocks and compile one. Checkpoints load either way."""
    use_iota_embed: bool
    """Look embeddings up by a matmul with one-hot vectors."""
    enable_dropout: bool
    """False switches dropout off whatever dropout_rate is."""
    dropout_rate: BelowOne
    """Share of activations dropped in training."""
    enable_nnx: bool
    """Stack the blocks with NNX. False here or in either key below selects Linen."""
    pure_nnx: bool
    """False selects Linen, as enable_nnx=False does."""
    pure_nnx_decoder: bool
    """False selects Linen, as enable_nnx=False does."""
    jax_cache_dir: str
    """Keeps compiled programs between runs; empty for none. A GPU job's hosts must share it."""
    compile_xla_flags: str
    """Options for the compiler of the step, as in '--xla_a=1 --xla_b=true'."""
    compiled_trainstep_file: str
    """`plan` keeps the compiled step under this name, and a run takes it from there."""
    deterministic: bool
    """Make a GPU's results the same in every run, at some cost in speed. Others' always are."""


class Routing(Keys):
    """Training a mixture of experts"""

    load_balance_loss_weight: Amount
    """Weight of the loss that evens out the experts' load. It is taken for each row and layer."""
    routed_bias_update_rate: Amount
    """For deepseek: the step by which a router's bias moves each expert towards the mean load."""
    sparse_matmul: bool
    """No token is dropped. False lets capacity_factor act, and computes in the same way."""
    capacity_factor: Annotated[float, Field(le=2**20)]
    """With sparse_matmul=False, an expert takes only so many times its even share of a row."""


class CustomRemat(Keys):
    """For remat_policy=custom: compute it again, keep it on the device, or keep it on the host"""

    decoder_layer_input: Place
    """A block's input."""
    context: Place
    """The attention kernel's output and log-sum-exp."""
    query_proj: Place
    """The queries."""
    key_proj: Place
    """The keys."""
    value_proj: Place
    """The values."""
    qkv_proj: Place
    """All three, with fused_qkv."""
    out_proj: Place
    """The output of attention's last projection."""
    query_wa_proj: Place
    """In latent attention, the queries' latent."""
    kv_wa_proj: Place
    """The latent of the keys and values, with the keys' rotated part."""
    mla_q: Place
    """The queries' latent, after its norm."""
    mla_kv: Place
    """The other latent, after its norm."""
    mlpwi: Place
    """The output of the MLP's input projection, where it has only one."""
    mlpwi_0: Place
    """The output of the MLP's first input projection."""
    mlpwi_1: Place
    """The output of the MLP's second input projection."""
    mlpwo: Place
    """The MLP's output."""
    moe_mlpwi_0: Place
    """The output of the experts' first input projection."""
    moe_mlpwi_1: Place
    """The output of the experts' second input projection."""
    moe_mlpwo: Place
    """The weighted sum of the experts' outputs."""


class TpuTiles(Keys):
    """Tiles of the TPU's attention kernel. 0 takes the size that is tuned for the chip"""

    sa_block_q: Count
    """Queries in a tile of the forward pass."""
    sa_block_kv: Count
    """Keys in a tile of the forward pass."""
    sa_block_kv_compute: Count
    """Keys of that tile in one matmul."""
    sa_block_q_dkv: Count
    """Queries in a tile of the pass that makes the gradients of keys and values."""
    sa_block_kv_dkv: Count
    """Keys in a tile of that pass."""
    sa_block_kv_dkv_compute: Count
    """Keys of that tile in one matmul."""
    sa_block_q_dq: Count
    """Queries in a tile of the pass that makes the gradient of the queries."""
    sa_block_kv_dq: Count
    """Keys in a tile of that pass."""


class Optimizer(Keys):
    """Optimizer"""

    opt_type: Literal["adamw", "adam_pax", "muon", "sgd"]
    """adam_pax makes AdamW's update, and stores its moments with the bias corrected."""
    learning_rate: Amount
    """The peak learning rate, which a linear warm-up leads to."""
    lr_schedule_type: Literal["cosine", "wsd"]
    """After the warm-up, cosine decays at once. wsd stays at the peak, and decays at the end."""
    wsd_decay_steps_fraction: Fraction
    """For wsd: share of the schedule spent decaying."""
    wsd_decay_style: Literal["linear", "cosine"]
    """For wsd: the shape of the decay."""
    learning_rate_schedule_steps: SizeOrAuto
    """Length of the schedule, after which the rate is 0. -1 takes steps."""
    warmup_steps_fraction: Fraction
    """Share of the schedule spent warming up."""
    learning_rate_final_fraction: Fraction
    """Where the decay ends, as a share of the peak."""
    gradient_clipping_threshold: Amount
    """Clip the gradient to this global norm; 0 for no clipping."""
    adam_b1: BelowOne
    """Decay of the first moment."""
    adam_b2: BelowOne
    """Decay of the second moment."""
    adam_eps: Amount
    """Added to the square root of Adam's second moment."""
    adam_eps_root: Amount
    """Added to Adam's second moment, inside the square root."""
    adam_weight_decay: Amount
    """Decoupled weight decay."""
    adamw_mask: Patterns
    """Parameters whose path holds one of these patterns are not decayed, as in [bias, norm]."""
    mu_dtype: Literal["", Dtype]
    """The dtype of the stored first moment. Empty means weight_dtype."""
    muon_beta: BelowOne
    """For muon: decay of the matrices' momentum. All other weights take the adam_* keys."""
    muon_weight_decay: Amount
    """For muon: decoupled weight decay of the matrices."""
    muon_consistent_rms: Positive | None
    """For muon: give each matrix's update this RMS, such as 0.2. Empty scales by its shape."""
    skip_step_on_spikes: bool
    """Skip an update whose loss or gradient norm is far above those of the last steps."""
    skip_step_interval: Annotated[int, Field(gt=1, le=2**20)]
    """The steps that a spike is measured against."""
    skip_step_scaling_factor: Amount
    """A spike is so many standard deviations above their mean."""
    trainable_parameters_mask: Patterns
    """Train only the parameters whose path holds one of these patterns; empty for all."""
    grad_dtype: Dtype
    """The dtype that the gradients of float32 weights are rounded to."""
    z_loss_multiplier: Amount
    """Adds this times logsumexp(logits)^2 to each token's loss."""
    optimizer_memory_host_offload: bool
    """Keep the moments in pinned host memory between steps."""
    shard_optimizer_over_data: bool
    """Split the moments among the copies of the model too (ZeRO-1)."""


class Data(Keys):
    """Data"""

    dataset_type: Literal["files", "synthetic", "tfds", "grain", "hf", "custom"]
    """Which of the keys below name the data. With custom, custom_job has a data set of its own."""
    train_files: str
    """For files: a file, a folder or a glob; or a mixture, as in 'a*,0.3;b*,0.7'."""
    eval_files: str
    """For files: the held-out data."""
    eval_fraction: BelowOne
    """Hold out this share of the training data, by a hash of its content and data_shuffle_seed."""
    text_documents: Literal["file", "paragraph", "line"]
    """What one document is in plain text."""
    dataset_path: str
    """For tfds: the data folder."""
    dataset_name: str
    """For tfds: NAME/CONFIG:VERSION. For `rl`: a data set of questions on the hub."""
    eval_dataset_name: str
    """For tfds and `rl`: the data set to evaluate on."""
    train_split: str
    """For tfds, hub and saved data sets: the split to train on."""
    eval_split: str
    """For tfds, and for eval_dataset_name in `rl`: the split to evaluate on."""
    grain_train_files: str
    """For grain: as train_files."""
    grain_eval_files: str
    """For grain: as eval_files."""
    grain_file_type: Literal["arrayrecord", "parquet", "tfrecord"]
    """Never needed: each file's content says what format it has."""
    hf_path: str
    """For hf: parquet, json, arrow, csv or text, for files; else a data set on the hub."""
    hf_name: str
    """For hub data sets: the configuration."""
    hf_data_dir: str
    """For hf: the folder that holds the files."""
    hf_train_files: str
    """For hf: as train_files."""
    hf_eval_files: str
    """For hf: as eval_files."""
    hf_eval_split: str
    """For hub and saved data sets: the split to evaluate on."""
    hf_access_token: str
    """For gated tokenizers and data sets; else HF_TOKEN. It is never logged or saved."""
    train_data_columns: Columns
    """The column that holds the data. `sft` and `dpo` may take two or three."""
    eval_data_columns: Columns
    """As train_data_columns, for evaluation."""
    tokenize_train_data: bool
    """False requires the column to hold token ids. Ids are used as they are either way."""
    tokenize_eval_data: bool
    """As tokenize_train_data, for evaluation."""
    train_tokenizer: bool
    """Train a BPE tokenizer of vocab_size tokens on the training text, for a new model."""
    max_documents: Count
    """Take only the first so many documents of each source; 0 for all."""
    data_cache_dir: str
    """Where tokenised data is kept, locally or in a bucket. Empty means ~/.cache/maxtext/data."""
    stream_data: bool
    """Tokenise the training documents while training. Their order is then another: see data.md."""
    stream_window: Annotated[int, Field(gt=0, le=512)]
    """Files that are streamed at once. About 1 MB of text from each is shuffled together."""
    stream_changed_files: bool
    """Resume at the same place in streamed files that were mended or copied, and not refuse."""
    stream_cache_gb: Amount
    """The most that is kept of the streamed tokens, for other hosts and for later epochs."""
    num_epoch: Size
    """Passes over the data. The run ends early if they run out."""
    enable_data_shuffling: bool
    """Shuffle the whole data set, anew in each epoch."""
    data_shuffle_seed: Count
    """Seeds the shuffle, the split of eval_fraction, and synthetic data."""
    packing: bool
    """Fill rows with several documents, which do not see each other."""
    use_truncation: bool
    """Cut what is longer than a row. False splits a document, and skips an example of `sft`."""
    reuse_example_batch: bool
    """Train on the first batch at every step, to time the step without the data."""
    restart_data: bool
    """If the data has changed since the checkpoint, start it afresh and not refuse."""
    grain_worker_count: Annotated[int, Field(ge=-1, le=256)]
    """Threads that make batches, for every dataset_type. Batches do not depend on it."""
    grain_num_threads: Annotated[int, Field(ge=1, le=1024)]
    """Requests that each of those threads keeps open to a cache in a bucket."""


class Tokenizing(Keys):
    """Tokenizer (recorded in our checkpoints)"""

    tokenizer_type: Literal["bytes", "sentencepiece", "tiktoken", "huggingface"]
    """bytes needs no file, and has 256 tokens."""
    tokenizer_path: str
    """The tokenizer's file or folder, or a hub name. Empty: the model's own, from the hub."""
    add_bos: bool
    """Start each text with the tokenizer's beginning token, if it has one."""
    add_eos: bool
    """End each text with the tokenizer's end token, if it has one."""
    chat_template: str
    """A Jinja template for conversations, in place of the tokenizer's own."""
    chat_template_path: str
    """A file with such a template: Jinja, or JSON with a "chat_template"."""
    parallel_threads: bool
    """Add the tags of <Parallel> traces. `sft` reads those as trees, and generating forks."""


class FineTuning(Keys):
    """For `maxtext sft`"""

    use_sft: bool
    """The job is fine-tuning. `sft` sets it; `plan`, `prepare` and `inspect` follow it."""
    sft_train_on_completion_only: bool
    """Train only on the assistant's turns."""
    automatic_sizes: list[Literal["max_target_length", "per_device_batch_size"]]
    """Choose these from the examples. With train_files and no dataset_type: those not given."""
    train_on_joined_threads: bool
    """Also train on threads where they see their siblings, as ThreadWeaver does."""


class Distilling(Keys):
    """For `maxtext distill` and `maxtext teacher-logits`"""

    student_overrides: dict[str, Any]
    """Keys for the student alone, as in student_overrides.base_emb_dim=256."""
    teacher_overrides: dict[str, Any]
    """Keys for the teacher alone, above all teacher_overrides.load_parameters_path."""
    distill_alpha: Fraction
    """The share of the loss that is the KL from the teacher; the rest is cross entropy."""
    distill_alpha_end: Fraction | None
    """The value of distill_alpha once the last step is made, if it has a schedule."""
    distill_alpha_schedule: Ramp
    """How distill_alpha moves to distill_alpha_end."""
    distill_temperature: Positive
    """Divides both models' logits in the KL, which is then multiplied by its square."""
    distill_temperature_end: Positive | None
    """The value of distill_temperature once the last step is made, if it has a schedule."""
    distill_temperature_schedule: Ramp
    """How distill_temperature moves to distill_temperature_end."""
    distill_beta: Amount
    """The weight of the feature loss, which compares the two models' attention outputs."""
    distill_beta_end: Amount | None
    """The value of distill_beta once the last step is made, if it has a schedule."""
    distill_beta_schedule: Ramp
    """How distill_beta moves to distill_beta_end."""
    distill_layer_indices: list[Count] | None
    """The layers that the feature loss compares; empty for all."""
    distill_feature_loss_type: Literal["cosine", "l2"]
    """1 - the cosine similarity, or the mean square of the difference."""
    offline_data_dir: str
    """What `teacher-logits` writes. `distill` then reads it, in place of data and teacher."""
    top_k: Size
    """For `teacher-logits`: how many logits of each token to keep."""


class Evaluation(Keys):
    """Evaluation"""

    eval_interval: Annotated[int, Field(ge=-1)]
    """Evaluate after every so many steps; -1 or 0 for never."""
    eval_start_step: Count
    """The first step to evaluate after."""
    eval_steps: SizeOrAuto
    """Batches in one evaluation; -1 for all."""
    eval_per_device_batch_size: Annotated[float, Field(ge=0, le=MAX_ROWS)]
    """Rows for each device in an evaluation batch. 0 takes per_device_batch_size."""
    target_eval_loss: Amount
    """End the run once an evaluation's loss is at or below this; 0 for never."""
    eval_at_ends: bool | None
    """Evaluate before and after the run. null: in `sft`, `dpo`, `rl`, or with eval_fraction."""
    early_stopping_patience: Count
    """End the run once so many evaluations in a row have not improved the loss; 0 for never."""
    early_stopping_min_delta: Amount
    """For early stopping: an improvement must be larger than this."""
    keep_best_checkpoint: bool
    """Keep the weights with the lowest evaluated loss, as `best` in the run's folder."""


class Checkpoints(Keys):
    """Checkpoints"""

    enable_checkpointing: bool
    """Save checkpoints, and resume from the run's newest."""
    checkpoint_period: Size
    """Save after each step that is a multiple of this."""
    checkpoint_period_seconds: Amount
    """Also save each time so many seconds have passed; 0 for never."""
    enable_autocheckpoint: bool
    """Never needed: SIGTERM, SIGHUP and Ctrl-C always save the step in hand."""
    save_checkpoint_on_start: bool
    """Save after step 0 too."""
    save_checkpoint_on_completion: bool
    """Save after the last step."""
    async_checkpointing: bool
    """Write checkpoints in the background. A CPU waits for large local ones, to spare memory."""
    max_num_checkpoints_to_keep: Size | None
    """Delete all but the newest so many; empty keeps all."""
    checkpoint_storage_use_ocdbt: bool
    """Write a few large files, and not a folder for each array."""
    checkpoint_storage_use_zarr3: bool
    """Write arrays as Zarr 3, and not Zarr 2."""
    load_parameters_path: str
    """Weights: a run or its `best`; a .../items folder; a Hugging Face folder; or a hub name."""
    load_full_state_path: str
    """A checkpoint to start from, with its weights, optimizer state and step."""


class Devices(Keys):
    """Devices"""

    hardware: Literal["", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    """Require this kind of device. Empty takes the best there is."""
    ici_data_parallelism: Shards
    """Within a slice: copies of the model. One of the ici keys may be -1, for the rest."""
    ici_fsdp_parallelism: Shards
    """Within a slice: shards of the rows and of the weights."""
    ici_fsdp_transpose_parallelism: Shards
    """Within a slice: as fsdp, but it splits the MLP's weights along their hidden axis."""
    ici_context_parallelism: Shards
    """Within a slice: shards of each row's tokens, and of the weights."""
    ici_tensor_parallelism: Shards
    """Within a slice: shards of the heads, the MLP and the vocabulary."""
    ici_expert_parallelism: Shards
    """Within a slice: shards of a mixture's experts. For all other weights it acts as fsdp."""
    ici_pipeline_parallelism: Shards
    """Within a slice: stages of a pipeline, each of which runs its own layers."""
    ici_diloco_parallelism: Shards
    """Within a slice: replicas that train apart. It needs enable_diloco."""
    dcn_data_parallelism: Shards
    """As ici_data_parallelism, across slices."""
    dcn_fsdp_parallelism: Shards
    """As ici_fsdp_parallelism, across slices."""
    dcn_fsdp_transpose_parallelism: Shards
    """As ici_fsdp_transpose_parallelism, across slices."""
    dcn_context_parallelism: Shards
    """As ici_context_parallelism, across slices."""
    dcn_tensor_parallelism: Shards
    """As ici_tensor_parallelism, across slices."""
    dcn_expert_parallelism: Shards
    """As ici_expert_parallelism, across slices."""
    dcn_pipeline_parallelism: Shards
    """As ici_pipeline_parallelism, across slices."""
    dcn_diloco_parallelism: Shards
    """As ici_diloco_parallelism, across slices."""
    num_slices: Shards
    """The number of slices. -1 asks the devices: on GPUs, each host is one."""
    sharding_tolerance: Amount
    """Refuse a model if a device holds this much more than its even share of the parameters."""
    shardy: bool
    """Partition with Shardy. False selects GSPMD where JAX still has it."""
    skip_jax_distributed_system: bool
    """Run as a single process, whatever the environment says."""
    jax_distributed_initialization_timeout: Size
    """Seconds to wait for the other processes."""
    stall_timeout_seconds: Annotated[int, Field(ge=-1)]
    """End the job if a step or a save takes longer. 0: never. -1: 1800, but never when alone."""
    compile_topology: str
    """For `maxtext plan`: hardware such as v6e-256, v5p-128 or h100-8. Empty means this machine."""
    compile_topology_num_slices: Shards
    """The number of such slices, joined over the data centre's network. -1 means one."""


class Reporting(Keys):
    """Reporting"""

    metrics_file: str
    """Append each step's metrics to this file too, as JSON Lines."""
    gcs_metrics: bool
    """Write the metrics to the run's metrics folder too, a file for every log_period steps."""
    save_config_to_gcs: bool
    """Write every key's value, but for the secret one, to config.yml in the run's folder."""
    enable_tensorboard: bool
    """Write TensorBoard events into the run's folder."""
    enable_wandb: bool
    """Log to Weights & Biases. Needs the `wandb` extra; WANDB_MODE=offline needs no account."""
    wandb_project_name: str
    """The project on Weights & Biases."""
    wandb_run_name: str
    """The run's name on Weights & Biases. Empty takes run_name."""
    enable_goodput_recording: bool
    """End the run by logging and tracking its goodput: the share of its time spent in steps."""
    monitor_goodput: bool
    """Also report goodput while the run goes on."""
    goodput_upload_interval_seconds: Amount
    """Seconds between the reports of monitor_goodput."""
    log_period: Size
    """Steps between uploads of metrics to a bucket, and between lines under a progress bar."""
    log_config: bool
    """Log the keys that differ from their defaults."""
    debug_sharding: bool
    """Log each parameter's sharding."""
    profiler: Literal["", "xplane", "nsys"]
    """xplane writes a trace for XProf. nsys marks the steps for `nsys profile`, on a GPU."""
    skip_first_n_steps_for_profiler: Count
    """Steps before the trace."""
    profiler_steps: Count
    """Steps in the trace."""


class Scoring(Keys):
    """Files for `maxtext score`, `generate` and `eval`"""

    input_file: str
    """JSON Lines of "tokens"; or of "text", to score; or "prompt" or "messages", to generate."""
    output_file: str
    """Gets a line of JSON for each row of input_file, or for each of its answers, in order."""
    overwrite_output: bool
    """Replace an output_file that holds something else."""


class Tasks(Keys):
    """For `maxtext eval`, with lm-evaluation-harness"""

    tasks: list[str]
    """Its tasks and groups by name, or the paths of their YAML files. Needs the `eval` extra."""
    task_include_path: str
    """A folder with tasks of your own."""
    num_fewshot: Count | None
    """Examples before each question. null takes the task's own number."""
    task_limit: Count
    """Take only the first so many questions of each task; 0 for all."""


class Generating(Keys):
    """For `maxtext generate` and `chat`, and for the completions of `rl`"""

    prompt: str
    """The text to continue."""
    use_chat_template: bool
    """Give the prompt as a user's turn, and generate the assistant's."""
    system_prompt: str
    """A system message for conversations that have none."""
    max_new_tokens: Size
    """Stop after so many, if no end token has come."""
    decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"]
    """All but greedy draw, seeded by init_weights_seed. composite is topk, then nucleus."""
    decode_sampling_temperature: Amount
    """Divides the logits before a draw."""
    decode_sampling_top_k: Annotated[int, Field(ge=-1)]
    """For topk: draw among so many of the likeliest tokens."""
    decode_sampling_nucleus_p: float
    """For nucleus: draw among the likeliest tokens that make up this probability."""
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=1000)]] | None
    """End an answer before the first of these texts."""
    stop_tokens: list[Count] | None
    """The ids that end an answer. null: the model's and the chat template's end tokens."""
    num_return_sequences: Annotated[int, Field(gt=0, le=2**16)]
    """Answers to each prompt, which share its prefill and its cache."""
    max_num_seqs: Annotated[int, Field(gt=0, le=2**16)] | None
    """The most answers that are decoded at once. null: 32 on a CPU, and else 128."""
    decode_weight_dtype: Literal["", "int8"]
    """int8 rounds the dense layers and the head for decoding, with a scale for each output."""
    fork_threads: bool
    """With parallel_threads: decode a block's threads side by side. False: one after another."""
    force_conclusion: bool
    """With parallel_threads: open a <Conclusion> after the threads, and not just a new line."""
    max_prefill_predict_length: int
    """For `rl`: skip longer prompts. A completion may take the rest of max_target_length."""
    sample_after_training: bool
    """End a training run by generating once, with the keys above."""


class Exporting(Keys):
    """For `maxtext export`"""

    output_dir: str
    """A new or empty folder, for the model and its card."""
    export_format: Literal["huggingface", "peft", "gguf"]
    """A whole model for transformers, an adapter for PEFT, or a file for llama.cpp."""
    export_dtype: Literal["", Dtype, "float16", "f16", "q8_0"]
    """Empty: the source's, unless that would undo the training. f16 and q8_0 are for gguf."""
    export_shard_bytes: Annotated[int, Field(gt=0)]
    """The most in one safetensors file, unless a tensor alone is larger."""


# The values of `attention` that take the device's best kernel.
AUTOMATIC_ATTENTION = "autoselected", "flash", "cudnn_flash_te", "cudnn_flash_jax"
COMPILING_KEYS = "jax_cache_dir", "compile_xla_flags", "compiled_trainstep_file"  # One for a job.
MODEL_KEYS = [*Architecture.model_fields, *Lora.model_fields]
RECORDED_KEYS = [*MODEL_KEYS, *Tokenizing.model_fields]  # Weights bring these with them.


class Config(
    Run,
    Custom,
    Data,
    Tokenizing,
    Architecture,
    Lora,  # type: ignore[valid-type, misc]
    Adapters,  # type: ignore[valid-type, misc]
    Computation,
    Routing,
    CustomRemat,
    TpuTiles,
    Optimizer,
    Evaluation,
    Checkpoints,
    Devices,
    scale_keys.Pipelining,
    scale_keys.Diloco,
    Reporting,
    FineTuning,
    Distilling,
    post_training_keys.Reference,
    post_training_keys.Preferring,
    post_training_keys.Dpo,  # type: ignore[valid-type, misc]
    post_training_keys.Reinforcing,
    post_training_keys.Grpo,  # type: ignore[valid-type, misc]
    post_training_keys.Rewarding,
    Scoring,
    Tasks,
    Generating,
    Exporting,
):
    """Every key's value. Only `cli`, `commands` and `jobs` see one."""

    @field_validator("decoder_block")
    @classmethod
    def _is_a_family(cls, name: str) -> str:
        if name not in families.names():
            raise ValueError(
                f"it must be one of {', '.join(families.names())}. For a family of your own, name "
                "its file with custom_job"
            )
        return name

    def require(self, command: str, *keys: str) -> None:
        """Raises UserError if one of the keys, which the command needs, is empty."""
        for key in keys:
            if not getattr(self, key):
                raise UserError(f"`maxtext {command}` needs {key}")

    def public(self) -> dict[str, Any]:
        """Returns all keys but the secret one: what may be logged and saved."""
        return self.model_dump(exclude={"hf_access_token"})
