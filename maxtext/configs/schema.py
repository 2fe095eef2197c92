"""The type and the meaning of every config key. The defaults are in base.yml.

Each key's docstring is its text in `--help` and in docs/keys.md, so write it for users. After a
change, run `python -m maxtext.configs.pages docs`.
"""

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
    """The name of the run's folder. If that has a checkpoint, the run resumes. `{data}` stands for
    the name of the data. `sft`, `dpo` and `rl` can choose a name themselves."""
    base_output_directory: str
    """The folder or bucket in which each run gets its folder. Empty means ./maxtext_output."""
    steps: SizeOrAuto
    """The total number of training steps. -1 means learning_rate_schedule_steps, or num_epoch
    passes over the data if that is -1 too. In `rl`, -1 always follows the data."""
    per_device_batch_size: Annotated[float, Field(gt=0, le=MAX_ROWS)]
    """Rows (for `dpo`, pairs) per device in one microbatch. A value below 1 needs context or tensor
    parallelism."""
    gradient_accumulation_steps: Annotated[int, Field(gt=0, le=MAX_ROWS)]
    """Microbatches per step. The loss is averaged over all the tokens of the step."""
    global_batch_size: Annotated[int, Field(ge=0, le=16 * MAX_ROWS)]
    """Rows per step over all devices. If it is not 0, it decides gradient_accumulation_steps."""
    use_tunix_gradient_accumulation: bool
    """Has no effect: accumulated gradients always equal those of the whole batch."""
    max_target_length: Length
    """The sequence length, in tokens. For `dpo` and `rl`, the limit for a prompt plus one
    answer."""
    init_weights_seed: Count
    """The random seed for the initial weights, dropout, stochastic rounding and sampling."""
    model_name: str
    """A built-in model config, such as llama2-7b. Your own file and arguments override its keys."""
    override_model_config: bool
    """Has no effect: the keys of model_name can always be overridden."""


class Custom(Keys):
    """Code of your own"""

    custom_job: str
    """A Python file to run, which defines a subclass of JobDefinition. FILE:CLASS picks one
    class."""
    custom_options: dict[str, Any]
    """Values for the annotated attributes of custom_job's class, as in custom_options.gamma=2."""


Lora = create_model(  # These keys have dots, so they cannot be attributes of a class statement.
    "Lora",
    __base__=Keys,
    __doc__="LoRA (recorded in our checkpoints)",
    **{  # type: ignore[call-overload]
        "lora.enable_lora": (
            bool,
            Field(description="Freeze the model, and train LoRA adapters on its dense layers."),
        ),
        "lora.lora_rank": (
            Annotated[int, Field(ge=0, le=2**16)],
            Field(description="The rank of each adapter."),
        ),
        "lora.lora_alpha": (
            Amount,
            Field(description="Each adapter is scaled by alpha / rank. 0 means alpha = rank."),
        ),
        "lora.train_embeddings": (
            bool,
            Field(
                description="Also train the embedding and the output layer. Use it if the data "
                "has special tokens that the model never learnt."
            ),
        ),
        "lora.lora_module_path": (
            str,
            Field(
                description="A regular expression. Only matrices whose whole path matches it get "
                "an adapter; empty for all."
            ),
        ),
        "lora.lora_weight_qtype": (
            Literal["int8", "nf4"] | None,
            Field(description="For QLoRA: quantise the frozen matrices to int8 or nf4."),
        ),
        "lora.lora_tile_size": (
            Size | None,
            Field(
                description="For QLoRA: how many of a matrix's inputs share one quantisation "
                "scale. null means all, so one scale per output."
            ),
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
            Field(
                description="An adapter to load: a PEFT adapter, or a LoRA run's folder. Its "
                "rank, alpha and targets come with it."
            ),
        ),
        "lora.keep_base": (
            Literal["auto", "never", "always"],
            Field(
                description="Whether a LoRA run saves the frozen weights. always puts them in "
                "every checkpoint. auto saves one copy, unless they are on the hub."
            ),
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
    """The attention kernel. autoselected, flash and the two cudnn values all take the best kernel
    for the device. dot_product is plain dense attention. The others each force one kernel."""
    dtype: Literal["auto", "float32", "bfloat16"]
    """The dtype of activations and matmuls. auto means bfloat16 on a GPU or TPU. On a CPU it means
    float32, unless bfloat16 trains faster there."""
    weight_dtype: Dtype
    """The dtype of the stored weights. Updates to bfloat16 are rounded stochastically."""
    logits_dot_in_fp32: bool
    """Compute the output layer in float32, whatever dtype is."""
    matmul_precision: Literal["default", "high", "highest", "bfloat16", "float32"]
    """JAX's precision for float32 matmuls on accelerators."""
    quantization: Literal["", "int8", "fp8"]
    """Quantise the matmuls of the transformer blocks, in both the forward and the backward pass.
    The experts of a mixture are rounded too, but run no faster."""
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
    """Gradient checkpointing: which activations to keep for the backward pass. The others are
    recomputed. none keeps all, full the fewest, and auto chooses by memory. See docs/memory.md."""
    scan_layers: bool
    """Run the layers in a scan, which compiles faster. Checkpoints load with either value."""
    use_iota_embed: bool
    """Look up embeddings by a matmul with one-hot vectors, instead of by indexing."""
    enable_dropout: bool
    """False switches dropout off whatever dropout_rate is."""
    dropout_rate: BelowOne
    """The fraction of activations that dropout sets to zero in training."""
    enable_nnx: bool
    """Run the layers with Flax NNX. If this, pure_nnx or pure_nnx_decoder is False, Linen is
    used."""
    pure_nnx: bool
    """False selects Linen, as enable_nnx=False does."""
    pure_nnx_decoder: bool
    """False selects Linen, as enable_nnx=False does."""
    jax_cache_dir: str
    """The folder of JAX's compilation cache; empty for none. All hosts of a GPU job must share
    it."""
    compile_xla_flags: str
    """XLA options for compiling the training step, as in '--xla_a=1 --xla_b=true'."""
    compiled_trainstep_file: str
    """A file for the training step, compiled ahead of time. `plan` writes it, and a run loads
    it."""
    deterministic: bool
    """Make results on a GPU exactly repeatable, at some cost in speed. On CPUs and TPUs they always
    are."""


class Routing(Keys):
    """Training a mixture of experts"""

    load_balance_loss_weight: Amount
    """The weight of the auxiliary load-balancing loss, which is computed per row and layer."""
    routed_bias_update_rate: Amount
    """For deepseek: how far each step moves a router's biases, to even out the experts' load."""
    sparse_matmul: bool
    """With True, the experts never drop a token. The only effect of False is to enable
    capacity_factor."""
    capacity_factor: Annotated[float, Field(le=2**20)]
    """With sparse_matmul=False: an expert takes at most this multiple of its even share of a row's
    tokens, and drops the rest. 0 or less means no limit."""


class CustomRemat(Keys):
    """For remat_policy=custom: recompute each activation, keep it on the device, or offload it"""

    decoder_layer_input: Place
    """The input of a transformer block."""
    context: Place
    """The attention kernel's output and log-sum-exp."""
    query_proj: Place
    """The queries."""
    key_proj: Place
    """The keys."""
    value_proj: Place
    """The values."""
    qkv_proj: Place
    """The queries, keys and values together, with fused_qkv."""
    out_proj: Place
    """The output of attention's last projection."""
    query_wa_proj: Place
    """In latent attention (MLA): the compressed queries."""
    kv_wa_proj: Place
    """In latent attention: the compressed keys and values, with the rotary part of the keys."""
    mla_q: Place
    """In latent attention: the compressed queries, after their norm."""
    mla_kv: Place
    """In latent attention: the compressed keys and values, after their norm."""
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
    """Keys per matmul, within a tile of sa_block_kv."""
    sa_block_q_dkv: Count
    """Queries in a tile of the backward pass for the keys and values."""
    sa_block_kv_dkv: Count
    """Keys in a tile of the backward pass for the keys and values."""
    sa_block_kv_dkv_compute: Count
    """Keys per matmul, within a tile of sa_block_kv_dkv."""
    sa_block_q_dq: Count
    """Queries in a tile of the backward pass for the queries."""
    sa_block_kv_dq: Count
    """Keys in a tile of the backward pass for the queries."""


class Optimizer(Keys):
    """Optimizer"""

    opt_type: Literal["adamw", "adam_pax", "muon", "sgd"]
    """The optimizer. adam_pax makes the same update as adamw, but stores bias-corrected moments."""
    learning_rate: Amount
    """The peak learning rate, which is reached after a linear warm-up."""
    lr_schedule_type: Literal["cosine", "wsd"]
    """The learning rate after the warm-up. cosine starts to decay at once. wsd (warm-up, stable,
    decay) stays at the peak, and decays at the end."""
    wsd_decay_steps_fraction: Fraction
    """For wsd: the fraction of the schedule that is spent decaying."""
    wsd_decay_style: Literal["linear", "cosine"]
    """For wsd: the shape of the decay."""
    learning_rate_schedule_steps: SizeOrAuto
    """The length of the schedule, after which the learning rate is 0. -1 means the whole run."""
    warmup_steps_fraction: Fraction
    """The fraction of the schedule that is spent warming up."""
    learning_rate_final_fraction: Fraction
    """The learning rate at the end of the decay, as a fraction of learning_rate."""
    gradient_clipping_threshold: Amount
    """Clip the gradient to this global norm; 0 for no clipping."""
    adam_b1: BelowOne
    """Adam's beta1: the decay rate of the first moment."""
    adam_b2: BelowOne
    """Adam's beta2: the decay rate of the second moment."""
    adam_eps: Amount
    """Added to the square root of Adam's second moment."""
    adam_eps_root: Amount
    """Added to Adam's second moment, inside the square root."""
    adam_weight_decay: Amount
    """Decoupled weight decay."""
    adamw_mask: Patterns
    """Regular expressions, as in [bias, norm]. A parameter whose path contains a match gets no
    weight decay."""
    mu_dtype: Literal["", Dtype]
    """The dtype of the stored first moment. Empty means weight_dtype."""
    muon_beta: BelowOne
    """For muon: the momentum of the weight matrices. All other weights use the adam_* keys."""
    muon_weight_decay: Amount
    """For muon: decoupled weight decay of the matrices."""
    muon_consistent_rms: Positive | None
    """For muon: scale each matrix's update to this RMS, such as 0.2. null scales it by sqrt(max(1,
    outputs / inputs))."""
    skip_step_on_spikes: bool
    """Skip an update whose loss or gradient norm is far above those of recent steps."""
    skip_step_interval: Annotated[int, Field(gt=1, le=2**20)]
    """For skip_step_on_spikes: the number of recent steps to compare with."""
    skip_step_scaling_factor: Amount
    """For skip_step_on_spikes: a spike is this many standard deviations above the recent mean."""
    trainable_parameters_mask: Patterns
    """Regular expressions. Only parameters whose path contains a match are trained; empty for
    all."""
    grad_dtype: Dtype
    """The dtype that the gradients of float32 weights are rounded to."""
    z_loss_multiplier: Amount
    """Adds this times logsumexp(logits)^2 to each token's loss."""
    optimizer_memory_host_offload: bool
    """Keep the optimizer's state in host memory between steps, to save memory on the devices."""
    shard_optimizer_over_data: bool
    """Also shard the optimizer's state over the data-parallel replicas (ZeRO-1)."""


class Data(Keys):
    """Data"""

    dataset_type: Literal["files", "synthetic", "tfds", "grain", "hf", "custom"]
    """Where the data comes from. files reads train_files; tfds, grain and hf read their own keys;
    synthetic is random tokens; custom is the data set of custom_job."""
    train_files: str
    """The training data: a file, a folder or a glob; or a weighted mixture, as in
    'a*,0.3;b*,0.7'."""
    eval_files: str
    """The evaluation data, for dataset_type=files."""
    eval_fraction: BelowOne
    """Hold out this fraction of the training data for evaluation. Each example is assigned by a
    hash of its content and data_shuffle_seed."""
    text_documents: Literal["file", "paragraph", "line"]
    """In a plain text file, what counts as one document."""
    dataset_path: str
    """For dataset_type=tfds: the data folder."""
    dataset_name: str
    """For tfds: the data set, as NAME/CONFIG:VERSION. For `rl`: a data set of questions on the
    Hugging Face hub."""
    eval_dataset_name: str
    """For tfds and `rl`: the data set to evaluate on."""
    train_split: str
    """The split to train on, of a tfds or Hugging Face data set."""
    eval_split: str
    """For tfds, and for eval_dataset_name in `rl`: the split to evaluate on."""
    grain_train_files: str
    """For dataset_type=grain: the training data, written as for train_files."""
    grain_eval_files: str
    """For dataset_type=grain: the evaluation data."""
    grain_file_type: Literal["arrayrecord", "parquet", "tfrecord"]
    """Has no effect: the format of each file is detected from its content."""
    hf_path: str
    """For dataset_type=hf: a data set on the Hugging Face hub; or parquet, json, arrow, csv or
    text, to read files of your own."""
    hf_name: str
    """For a data set on the hub: the name of its configuration (its subset)."""
    hf_data_dir: str
    """For dataset_type=hf: the folder that holds the files."""
    hf_train_files: str
    """For dataset_type=hf: the training data, written as for train_files."""
    hf_eval_files: str
    """For dataset_type=hf: the evaluation data."""
    hf_eval_split: str
    """The split to evaluate on, of a Hugging Face data set."""
    hf_access_token: str
    """Your Hugging Face token, for gated models and data sets. Empty means the variable HF_TOKEN.
    It is never logged or saved."""
    train_data_columns: Columns
    """The column that holds the data. `sft` and `dpo` may take two or three."""
    eval_data_columns: Columns
    """As train_data_columns, for evaluation."""
    tokenize_train_data: bool
    """With False, the column must hold token ids. With True it may hold text or token ids."""
    tokenize_eval_data: bool
    """As tokenize_train_data, for evaluation."""
    train_tokenizer: bool
    """Train a BPE tokenizer of vocab_size tokens on the training text, for a new model."""
    max_documents: Count
    """Read only this many documents from the start of each source of data; 0 for all."""
    data_cache_dir: str
    """Where tokenised data is kept, locally or in a bucket. Empty means ~/.cache/maxtext/data."""
    stream_data: bool
    """Tokenise the training documents while training, instead of beforehand. This changes their
    order: see docs/data.md."""
    stream_window: Annotated[int, Field(gt=0, le=512)]
    """For stream_data: how many files are read at once. About 1 MB of text from each is shuffled
    together."""
    stream_changed_files: bool
    """For stream_data: resume at the same position even if the files have been repaired or copied.
    Otherwise that is an error."""
    stream_cache_gb: Amount
    """For stream_data: the limit in GB of the cache of tokens, which other hosts and later epochs
    reuse."""
    num_epoch: Size
    """The number of passes over the data. If they end before `steps`, so does the run."""
    enable_data_shuffling: bool
    """Shuffle the whole data set, anew in each epoch."""
    data_shuffle_seed: Count
    """Seeds the shuffle, the split of eval_fraction, and synthetic data."""
    packing: bool
    """Pack several documents or examples into each row. They do not attend to each other."""
    use_truncation: bool
    """Truncate what is longer than max_target_length. With False, a long document is split over
    several rows, and a long example of `sft` is skipped."""
    reuse_example_batch: bool
    """Train on the first batch at every step, to time the step without the data."""
    restart_data: bool
    """If the data has changed since the checkpoint, resume from its first row. Otherwise that is an
    error."""
    grain_worker_count: Annotated[int, Field(ge=-1, le=256)]
    """The number of threads that prepare batches, for any dataset_type. It does not change them."""
    grain_num_threads: Annotated[int, Field(ge=1, le=1024)]
    """The number of concurrent reads by each of those threads, if the token cache is in a
    bucket."""


class Tokenizing(Keys):
    """Tokenizer (recorded in our checkpoints)"""

    tokenizer_type: Literal["bytes", "sentencepiece", "tiktoken", "huggingface"]
    """The kind of tokenizer. bytes is built in: it has 256 tokens, and needs no file."""
    tokenizer_path: str
    """The tokenizer's file or folder, or its name on the Hugging Face hub. Empty means the model's
    own."""
    add_bos: bool
    """Start each text with the tokenizer's beginning token, if it has one."""
    add_eos: bool
    """End each text with the tokenizer's end token, if it has one."""
    chat_template: str
    """A Jinja template for conversations, in place of the tokenizer's own."""
    chat_template_path: str
    """A file with a chat template: Jinja, or JSON with a "chat_template"."""
    parallel_threads: bool
    """For parallel reasoning: add <Parallel> and its related tags to the tokenizer. `sft` then
    trains on such traces as trees, and generation forks at the tags. See docs/threads.md."""


class FineTuning(Keys):
    """For `maxtext sft`"""

    use_sft: bool
    """Read the data as examples for fine-tuning. `sft` sets it, and `plan`, `prepare` and `inspect`
    obey it."""
    sft_train_on_completion_only: bool
    """Train only on the assistant's turns."""
    automatic_sizes: list[Literal["max_target_length", "per_device_batch_size"]]
    """Which of max_target_length and per_device_batch_size to choose from the examples' lengths. If
    you set train_files and no dataset_type, the default is each one that you do not set."""
    train_on_joined_threads: bool
    """With parallel_threads: also train on each thread in the joined text, where it sees the
    earlier threads, as ThreadWeaver does."""


class Distilling(Keys):
    """For `maxtext distill` and `maxtext teacher-logits`"""

    student_overrides: dict[str, Any]
    """Keys for the student alone, as in student_overrides.base_emb_dim=256."""
    teacher_overrides: dict[str, Any]
    """Keys for the teacher alone. teacher_overrides.load_parameters_path names its weights."""
    distill_alpha: Fraction
    """The weight of the KL divergence from the teacher. The cross entropy gets 1 minus this."""
    distill_alpha_end: Fraction | None
    """The value of distill_alpha at the end of the run, if it has a schedule."""
    distill_alpha_schedule: Ramp
    """How distill_alpha moves to distill_alpha_end."""
    distill_temperature: Positive
    """The softmax temperature of both models in the KL term, which is multiplied by its square."""
    distill_temperature_end: Positive | None
    """The value of distill_temperature at the end of the run, if it has a schedule."""
    distill_temperature_schedule: Ramp
    """How distill_temperature moves to distill_temperature_end."""
    distill_beta: Amount
    """The weight of the feature loss, which compares the two models' attention outputs."""
    distill_beta_end: Amount | None
    """The value of distill_beta at the end of the run, if it has a schedule."""
    distill_beta_schedule: Ramp
    """How distill_beta moves to distill_beta_end."""
    distill_layer_indices: list[Count] | None
    """The layers that the feature loss compares; empty for all."""
    distill_feature_loss_type: Literal["cosine", "l2"]
    """The feature loss: cosine is 1 minus the cosine similarity, and l2 is the mean squared
    error."""
    offline_data_dir: str
    """The folder of stored logits. `teacher-logits` writes it, and `distill` then reads it instead
    of the training data and the teacher."""
    top_k: Size
    """For `teacher-logits`: how many logits of each token to keep."""


class Evaluation(Keys):
    """Evaluation"""

    eval_interval: Annotated[int, Field(ge=-1)]
    """The number of steps between evaluations; -1 or 0 for no periodic evaluation."""
    eval_start_step: Count
    """The first step to evaluate after."""
    eval_steps: SizeOrAuto
    """Batches in one evaluation; -1 for all."""
    eval_per_device_batch_size: Annotated[float, Field(ge=0, le=MAX_ROWS)]
    """Rows for each device in an evaluation batch. 0 takes per_device_batch_size."""
    target_eval_loss: Amount
    """End the run once an evaluation's loss is at or below this; 0 for never."""
    eval_at_ends: bool | None
    """Evaluate before the first step and after the last. null means True for `sft`, `dpo` and `rl`,
    or with eval_fraction."""
    early_stopping_patience: Count
    """End the run after this many evaluations in a row without a better loss; 0 for never."""
    early_stopping_min_delta: Amount
    """For early stopping: an improvement must be larger than this."""
    keep_best_checkpoint: bool
    """Keep the weights with the lowest evaluation loss, as `best` in the run's folder."""


class Checkpoints(Keys):
    """Checkpoints"""

    enable_checkpointing: bool
    """Save checkpoints, and resume from the run's newest."""
    checkpoint_period: Size
    """Save a checkpoint after each step whose number is a multiple of this."""
    checkpoint_period_seconds: Amount
    """Also save each time that this many seconds have passed; 0 for never."""
    enable_autocheckpoint: bool
    """Has no effect: a checkpoint is always saved on SIGTERM, SIGHUP and Ctrl-C."""
    save_checkpoint_on_start: bool
    """Save after step 0 too."""
    save_checkpoint_on_completion: bool
    """Save after the last step."""
    async_checkpointing: bool
    """Write checkpoints in the background. To save memory, a run on a CPU still waits for a large
    local checkpoint."""
    max_num_checkpoints_to_keep: Size | None
    """Keep only this many of the newest checkpoints; null keeps all."""
    checkpoint_storage_use_ocdbt: bool
    """Write a checkpoint as a few large files (OCDBT), instead of a folder for each array."""
    checkpoint_storage_use_zarr3: bool
    """Write arrays as Zarr 3, and not Zarr 2."""
    load_parameters_path: str
    """The weights to load: a name on the Hugging Face hub, a Hugging Face folder, a run's folder
    (for its newest checkpoint), RUN/best, or a checkpoint's .../items folder."""
    load_full_state_path: str
    """A checkpoint to start from, with its weights, optimizer state and step."""


class Devices(Keys):
    """Devices"""

    hardware: Literal["", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    """Fail unless the devices are of this kind. Empty takes the best that is present."""
    ici_data_parallelism: Shards
    """Data-parallel replicas of the model within a slice, which is a TPU slice or a GPU host. One
    of the ici keys may be -1, to take all the remaining devices."""
    ici_fsdp_parallelism: Shards
    """FSDP shards within a slice. They split both the batch and the weights."""
    ici_fsdp_transpose_parallelism: Shards
    """Like ici_fsdp_parallelism, but it splits the MLP's weights along their hidden axis."""
    ici_context_parallelism: Shards
    """Context-parallel shards within a slice. They split each sequence, and the weights."""
    ici_tensor_parallelism: Shards
    """Tensor-parallel shards within a slice. They split the heads, the MLP and the vocabulary."""
    ici_expert_parallelism: Shards
    """Expert-parallel shards within a slice. They split the experts, and act as FSDP shards for all
    other weights."""
    ici_pipeline_parallelism: Shards
    """Pipeline stages within a slice. Each runs its own part of the layers."""
    ici_diloco_parallelism: Shards
    """DiLoCo replicas within a slice. It needs enable_diloco."""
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
    """The number of slices. -1 detects it. On GPUs, each host counts as one slice."""
    sharding_tolerance: Amount
    """Refuse a model if a device would hold more than its even share of the parameters, by more
    than this fraction."""
    shardy: bool
    """Partition with Shardy. False selects GSPMD where JAX still has it."""
    skip_jax_distributed_system: bool
    """Run as a single process, whatever the environment says."""
    jax_distributed_initialization_timeout: Size
    """Seconds to wait for the other processes."""
    stall_timeout_seconds: Annotated[int, Field(ge=-1)]
    """End the job if a step or a save takes longer than this; 0 for never. -1 means 1800 with
    several processes, and never with one."""
    compile_topology: str
    """For `maxtext plan`: the hardware to compile for, such as v6e-256, v5p-128 or h100-8. Empty
    means this machine."""
    compile_topology_num_slices: Shards
    """The number of slices of compile_topology, joined by the data centre's network. -1 means
    one."""


class Reporting(Keys):
    """Reporting"""

    metrics_file: str
    """Append each step's metrics to this file too, as JSON Lines."""
    gcs_metrics: bool
    """Also write the metrics to `metrics` in the run's folder, one file per log_period steps."""
    save_config_to_gcs: bool
    """Write all keys except hf_access_token to config.yml in the run's folder."""
    enable_tensorboard: bool
    """Write TensorBoard events into the run's folder."""
    enable_wandb: bool
    """Log to Weights & Biases. Needs the `wandb` extra; WANDB_MODE=offline needs no account."""
    wandb_project_name: str
    """The project on Weights & Biases."""
    wandb_run_name: str
    """The run's name on Weights & Biases. Empty takes run_name."""
    enable_goodput_recording: bool
    """Report goodput at the end of the run: the fraction of its time that was spent in steps."""
    monitor_goodput: bool
    """Also report goodput while the run goes on."""
    goodput_upload_interval_seconds: Amount
    """Seconds between the reports of monitor_goodput."""
    log_period: Size
    """Steps between uploads of metrics to a bucket, and between log lines while a progress bar is
    shown."""
    log_config: bool
    """Log the keys that differ from their defaults."""
    debug_sharding: bool
    """Log each parameter's sharding."""
    profiler: Literal["", "xplane", "nsys"]
    """xplane writes a trace for XProf. nsys marks the steps for `nsys profile`, on a GPU."""
    skip_first_n_steps_for_profiler: Count
    """The number of steps to run before profiling starts."""
    profiler_steps: Count
    """The number of steps to profile."""


class Scoring(Keys):
    """Files for `maxtext score`, `generate` and `eval`"""

    input_file: str
    """A JSON Lines file. For `score`, each row has "text" or "tokens". For `generate`, each has
    "prompt", "messages" or "tokens"."""
    output_file: str
    """The file for the results. `score` writes a line of JSON for each row of input_file, and
    `generate` one for each answer, in order."""
    overwrite_output: bool
    """Replace output_file if it already holds something else."""


class Tasks(Keys):
    """For `maxtext eval`, with lm-evaluation-harness"""

    tasks: list[str]
    """The names of tasks or groups, or the paths of their YAML files. Needs the `eval` extra."""
    task_include_path: str
    """A folder with tasks of your own."""
    num_fewshot: Count | None
    """The number of few-shot examples before each question. null takes the task's own number."""
    task_limit: Count
    """Evaluate only this many questions from the start of each task; 0 for all."""


class Generating(Keys):
    """For `maxtext generate` and `chat`, and for the completions of `rl`"""

    prompt: str
    """The text to continue."""
    use_chat_template: bool
    """Format the prompt as a user's message with the chat template, and generate the reply."""
    system_prompt: str
    """A system message for conversations that have none."""
    max_new_tokens: Size
    """The greatest number of tokens to generate for one answer."""
    decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"]
    """How each token is chosen. weighted samples from all tokens, and composite applies topk and
    then nucleus. The seed is init_weights_seed."""
    decode_sampling_temperature: Amount
    """The sampling temperature, which divides the logits."""
    decode_sampling_top_k: Annotated[int, Field(ge=-1)]
    """For topk and composite: sample from this many of the likeliest tokens."""
    decode_sampling_nucleus_p: float
    """For nucleus and composite: sample from the likeliest tokens that add up to this probability
    (top-p)."""
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=1000)]] | None
    """End an answer at the first of these strings, which is left out of it."""
    stop_tokens: list[Count] | None
    """The ids that end an answer. null: the model's and the chat template's end tokens."""
    num_return_sequences: Annotated[int, Field(gt=0, le=2**16)]
    """The number of answers to each prompt. The prompt is computed only once."""
    max_num_seqs: Annotated[int, Field(gt=0, le=2**16)] | None
    """The greatest number of answers that are decoded at once. null means 32 on a CPU, and 128 on a
    GPU or TPU."""
    decode_weight_dtype: Literal["", "int8"]
    """int8 quantises the dense layers and the output layer for generation, with one scale per
    output channel."""
    fork_threads: bool
    """With parallel_threads: generate the threads of a <Parallel> block at the same time. False
    generates them one after another."""
    force_conclusion: bool
    """With parallel_threads: insert <Conclusion> after the threads, instead of only a new line."""
    max_prefill_predict_length: int
    """For `rl`: the limit of a prompt, in tokens; longer prompts are skipped. The limit of a
    completion is max_target_length minus this."""
    sample_after_training: bool
    """At the end of a training run, print one answer to `prompt`."""


class Exporting(Keys):
    """For `maxtext export`"""

    output_dir: str
    """A new or empty folder, for the model and its card."""
    export_format: Literal["huggingface", "peft", "gguf"]
    """A whole model for transformers, an adapter for PEFT, or a file for llama.cpp."""
    export_dtype: Literal["", Dtype, "float16", "f16", "q8_0"]
    """The dtype of the exported weights. Empty keeps that of the original model, unless rounding to
    it would undo the fine-tuning. f16 and q8_0 are for gguf."""
    export_shard_bytes: Annotated[int, Field(gt=0)]
    """The greatest size of one safetensors file, unless a single tensor is larger."""


# The values of `attention` that take the device's best kernel.
AUTOMATIC_ATTENTION = "autoselected", "flash", "cudnn_flash_te", "cudnn_flash_jax"
COMPILING_KEYS = "jax_cache_dir", "compile_xla_flags", "compiled_trainstep_file"  # One for a job.
# The keys that name stored weights to load.
WEIGHTS_KEYS = "load_parameters_path", "load_full_state_path", "lora.lora_restore_path"
MODEL_KEYS = [*Architecture.model_fields, *Lora.model_fields]
RECORDED_KEYS = [*MODEL_KEYS, *Tokenizing.model_fields]  # Loaded weights supply these.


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
