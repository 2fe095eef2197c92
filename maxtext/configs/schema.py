"""Every key that acts: its type and its meaning. The defaults are in base.yml."""

import dataclasses
import re
import time
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from maxtext.models.families import FAMILIES


def _positive_or_minus_one(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it must be positive, or -1")
    return value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


Count = Annotated[int, Field(ge=0, lt=2**31)]
Size = Annotated[int, Field(gt=0, lt=2**31)]
SizeOrAuto = Annotated[int, Field(lt=2**31), AfterValidator(_positive_or_minus_one)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Dtype = Literal["bfloat16", "float32"]
Ramp = Literal["constant", "linear", "cosine"]
Columns = Annotated[list[str], Field(min_length=1, max_length=2)]
Patterns = list[Annotated[str, Field(max_length=200), AfterValidator(_pattern)]]


class Keys(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )


class Run(Keys):
    """The run"""

    run_name: str
    """Names the run's folder; the same name resumes it. `{data}` stands for the data's name."""
    base_output_directory: str
    """Holds the runs' folders, locally or on gs://. Empty means ./maxtext_output."""
    steps: SizeOrAuto
    """Train until so many updates are made. -1: learning_rate_schedule_steps, else num_epoch."""
    per_device_batch_size: Positive
    """Rows for each device in one microbatch. Below 1 needs context or tensor parallelism."""
    gradient_accumulation_steps: Size
    """Microbatches in a step. Their sum is divided once, by all of their tokens."""
    global_batch_size: Count
    """Rows in a step, over all devices; the accumulation then follows from it. 0 for none."""
    use_tunix_gradient_accumulation: bool
    """Never needed: accumulated gradients are always those of the whole batch."""
    max_target_length: Size
    """Tokens in a row."""
    init_weights_seed: Count
    """Seeds the initial weights and dropout."""
    model_name: str
    """A packaged model file, such as llama2-7b. Your own file and arguments win over it."""
    override_model_config: bool
    """Never needed: the keys of a model file can always be overridden."""


class Architecture(Keys):
    """Architecture (recorded in our checkpoints)"""

    decoder_block: Literal[*FAMILIES]  # type: ignore[valid-type]
    """The model family."""
    vocab_size: Size
    """Rows of the embedding: at least the tokenizer's size."""
    base_emb_dim: Size
    """Width of the model."""
    base_mlp_dim: Size
    """Width of the MLP."""
    base_num_decoder_layers: Annotated[int, Field(gt=0, le=4096)]
    """Number of blocks."""
    base_num_query_heads: Size
    """Query heads."""
    base_num_kv_heads: Size
    """Key-value heads; they must divide the query heads."""
    head_dim: Size
    """Size of a head."""
    global_parameter_scale: Size
    """A power of two that multiplies the parameters, by doubling the base_* keys in turn."""
    mlp_activations: Annotated[list[Literal["silu", "gelu", "relu", "linear"]], Field(min_length=1)]
    """One input projection for each; their results are multiplied."""
    normalization_layer_epsilon: Positive
    """Added to the mean square in each norm."""
    logits_via_embedding: bool
    """Tie the head to the embedding."""
    normalize_embedding_logits: bool
    """Divide a tied head's logits by the square root of the width."""
    tied_head_dtype: Literal["", Dtype]
    """Round a tied head's table to this. Empty means dtype; MaxText always uses bfloat16."""
    fused_qkv: bool
    """One kernel for queries, keys and values. Needs as many key-value heads as query heads."""
    use_qk_norm: bool
    """Normalise each query and key before rotating it."""
    attention_bias: bool
    """Biases on the queries, keys and values, for decoder_block=qwen2."""
    fold_query_scale: bool | None
    """Keep 1 / sqrt(head_dim) in the query kernel. Empty: as MaxText does for the family."""
    trainable_position_size: Annotated[int, Field(ge=-1, lt=2**31)]
    """Learn an embedding for this many positions; -1 for none."""
    rope_type: Literal["default", "llama3.1"]
    """llama3.1 rotates neighbouring elements; default pairs the two halves of a head."""
    rope_use_scale: bool
    """With rope_type=llama3.1, stretch the long wavelengths."""
    rope_scaling: Literal["", "linear", "llama3"]
    """With rope_type=default, stretch all wavelengths, or the long ones as Llama 3 does."""
    rope_scaling_factor: Positive
    """How far they are stretched."""
    rope_original_length: Size
    """Llama 3's scaling stretches the wavelengths above this."""
    rope_min_timescale: Positive
    """The shortest rotary timescale."""
    rope_max_timescale: Positive
    """The longest rotary timescale (theta)."""
    attention_type: Literal["global", "local_sliding"]
    """local_sliding limits every layer to sliding_window_size."""
    sliding_window_size: Count
    """Tokens that a query sees, itself included."""


Lora = create_model(  # Its keys have dots, which a class cannot spell.
    "Lora",
    __base__=Keys,
    __doc__="LoRA (recorded in our checkpoints)",
    **{  # type: ignore[call-overload]
        "lora.enable_lora": (
            bool,
            Field(description="Train only an adapter on each block's dense layers."),
        ),
        "lora.lora_rank": (Count, Field(description="Their rank.")),
        "lora.lora_alpha": (
            Amount,
            Field(description="Scales them by alpha / rank. 0 takes the rank."),
        ),
    },
)


class Computation(Keys):
    """Computation"""

    attention: Literal[
        "autoselected", "flash", "cudnn_flash_te", "dot_product", "cpu", "gpu", "tpu", "xla"
    ]
    """The first three take the device's best kernel. dot_product is dense; the rest name ours."""
    dtype: Dtype
    """Of activations and products."""
    weight_dtype: Dtype
    """Of the stored weights."""
    logits_dot_in_fp32: bool
    """Apply the head in float32, whatever dtype is."""
    matmul_precision: Literal["default", "high", "highest", "bfloat16", "float32"]
    """JAX's precision for float32 products on accelerators."""
    quantization: Literal["", "int8", "fp8"]
    """Quantise the blocks' dense products, forward and backward."""
    remat_policy: Literal[
        "none",
        "minimal",
        "save_dot_except_mlpwi",
        "save_dot_except_mlp",
        "save_qkv_proj",
        "save_out_proj",
        "full",
    ]
    """How much of a block the backward pass computes again, from least to most."""
    scan_layers: bool
    """Stack the blocks and compile one. Checkpoints load either way."""
    use_iota_embed: bool
    """Look embeddings up by a product with one-hot vectors."""
    enable_dropout: bool
    """False switches dropout off whatever dropout_rate is."""
    dropout_rate: BelowOne
    """Share of activations dropped in training."""
    enable_nnx: bool
    """Stack the blocks with NNX. False here or in either key below selects Linen."""
    pure_nnx: bool
    """See enable_nnx."""
    pure_nnx_decoder: bool
    """See enable_nnx."""
    jax_cache_dir: str
    """Keeps compiled programs between runs. Empty switches that off."""


class Optimizer(Keys):
    """Optimizer"""

    opt_type: Literal["adamw", "adam_pax"]
    """Both make AdamW's update; adam_pax stores its moments with the bias corrected."""
    learning_rate: Amount
    """The peak: a linear warm-up, then a cosine."""
    learning_rate_schedule_steps: SizeOrAuto
    """Length of the schedule, after which the rate is 0. -1 takes steps."""
    warmup_steps_fraction: Fraction
    """Share of the schedule spent warming up."""
    learning_rate_final_fraction: Fraction
    """Where the cosine ends, as a share of the peak."""
    gradient_clipping_threshold: Amount
    """Clip the gradient to this global norm; 0 for no clipping."""
    adam_b1: BelowOne
    """Decay of the first moment."""
    adam_b2: BelowOne
    """Decay of the second moment."""
    adam_eps: Amount
    """Added outside the square root."""
    adam_eps_root: Amount
    """Added inside the square root."""
    adam_weight_decay: Amount
    """Decoupled decay."""
    adamw_mask: Patterns
    """Parameters whose path holds one of these patterns are not decayed, as in [bias, norm]."""
    mu_dtype: Literal["", Dtype]
    """Of the stored first moment. Empty means weight_dtype."""
    z_loss_multiplier: Amount
    """Adds this times logsumexp(logits)^2 to each token's loss."""
    optimizer_memory_host_offload: bool
    """Keep the moments in pinned host memory between steps."""


class Data(Keys):
    """Data"""

    dataset_type: Literal["files", "synthetic", "tfds", "grain", "hf"]
    """Which of the keys below name the data. All but synthetic share one pipeline."""
    train_files: str
    """For files: a file, a folder or a glob; or a mixture, as in 'a*,0.3;b*,0.7'."""
    eval_files: str
    """For files: the held-out data."""
    text_documents: Literal["file", "paragraph", "line"]
    """What one document is in plain text."""
    dataset_path: str
    """For tfds: the data folder."""
    dataset_name: str
    """For tfds: NAME/CONFIG:VERSION."""
    eval_dataset_name: str
    """For tfds: the same for evaluation."""
    train_split: str
    """For tfds and hub data sets."""
    eval_split: str
    """For tfds."""
    grain_train_files: str
    """For grain: as train_files."""
    grain_eval_files: str
    """For grain: as eval_files."""
    grain_file_type: Literal["arrayrecord", "parquet", "tfrecord"]
    """For grain. Where a file's content says otherwise, the content wins."""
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
    """For hub data sets: the split to evaluate on."""
    hf_access_token: str
    """For gated tokenizers and data sets; else HF_TOKEN. It is never logged or saved."""
    train_data_columns: Columns
    """The column that holds the data. `sft` may take two: the prompt and the completion."""
    eval_data_columns: Columns
    """The same for evaluation."""
    tokenize_train_data: bool
    """False requires the column to hold token ids. Ids are used as they are either way."""
    tokenize_eval_data: bool
    """The same for evaluation."""
    max_documents: Count
    """Take only the first so many documents of each source; 0 for all."""
    data_cache_dir: str
    """Where tokenised data is kept, locally or on gs://. Empty means ~/.cache/maxtext/data."""
    num_epoch: Size
    """Passes over the data. The run ends early if they run out."""
    enable_data_shuffling: bool
    """Shuffle the whole data set, anew in each epoch."""
    data_shuffle_seed: Count
    """Seeds that shuffle, and synthetic data."""
    packing: bool
    """Fill rows with several documents, which do not see each other."""
    use_truncation: bool
    """Cut what is longer than a row. False splits a document, and skips an example of `sft`."""
    restart_data: bool
    """If the data has changed since the checkpoint, start it afresh and not refuse."""
    grain_worker_count: Annotated[int, Field(ge=-1, le=256)]
    """Threads that make batches, for every dataset_type. Batches do not depend on it."""
    grain_num_threads: Annotated[int, Field(ge=1, le=1024)]
    """Requests that each of them keeps open to a cache on gs://."""


class Tokenizer(Keys):
    """Tokenizer (recorded in our checkpoints)"""

    tokenizer_type: Literal["bytes", "sentencepiece", "tiktoken", "huggingface"]
    """bytes needs no file, and has 256 tokens."""
    tokenizer_path: str
    """The tokenizer's file; for huggingface, a folder or a hub name."""
    add_bos: bool
    """Start each text with the tokenizer's beginning token, if it has one."""
    add_eos: bool
    """End each text with the tokenizer's end token, if it has one."""
    chat_template: str
    """A Jinja template for conversations, in place of the tokenizer's own."""
    chat_template_path: str
    """The same from a file: Jinja, or JSON with a "chat_template"."""
    parallel_threads: bool
    """Add the tags of <Parallel> traces to the vocabulary. `sft` then reads traces as trees."""


class FineTuning(Keys):
    """For `maxtext sft`"""

    use_sft: bool
    """The job is fine-tuning. `sft` sets it; `plan`, `prepare` and `inspect` follow it."""
    sft_train_on_completion_only: bool
    """Train only on the assistant's turns."""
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
    """What it has moved to once the last step is made, if it has a schedule."""
    distill_alpha_schedule: Ramp
    """How it gets there."""
    distill_temperature: Positive
    """Divides both models' logits in the KL, which is then multiplied by its square."""
    distill_temperature_end: Positive | None
    """As for alpha."""
    distill_temperature_schedule: Ramp
    """As for alpha."""
    distill_beta: Amount
    """The weight of the feature loss, which compares the two models' attention outputs."""
    distill_beta_end: Amount | None
    """As for alpha."""
    distill_beta_schedule: Ramp
    """As for alpha."""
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
    eval_per_device_batch_size: Amount
    """0 takes per_device_batch_size."""


class Checkpoints(Keys):
    """Checkpoints"""

    enable_checkpointing: bool
    """Save checkpoints, and resume from the run's newest."""
    checkpoint_period: Size
    """Save after each step that is a multiple of this."""
    checkpoint_period_seconds: Amount
    """Also save each time so many seconds have passed; 0 for never."""
    enable_autocheckpoint: bool
    """Never needed: SIGTERM and Ctrl-C always save the step in hand."""
    save_checkpoint_on_start: bool
    """Count step 0 as such a multiple."""
    save_checkpoint_on_completion: bool
    """Save after the last step."""
    async_checkpointing: bool
    """Write in the background."""
    max_num_checkpoints_to_keep: Size | None
    """Delete all but the newest so many; empty keeps all."""
    checkpoint_storage_use_ocdbt: bool
    """Write a few large files, and not a folder for each array."""
    checkpoint_storage_use_zarr3: bool
    """Write arrays as Zarr 3, and not Zarr 2."""
    load_parameters_path: str
    """Weights: a .../items folder, ours or MaxText's; a Hugging Face folder; or a hub name."""
    load_full_state_path: str
    """Start from its weights, optimizer state and step."""


class Devices(Keys):
    """Devices"""

    hardware: Literal["", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    """Require this kind of device. Empty takes the best there is."""
    ici_data_parallelism: SizeOrAuto
    """Within a slice: copies of the model. One of the ici keys may be -1, for the rest."""
    ici_fsdp_parallelism: SizeOrAuto
    """Within a slice: shards of the rows and of the weights."""
    ici_context_parallelism: SizeOrAuto
    """Within a slice: shards of each row's tokens, and of the weights."""
    ici_tensor_parallelism: SizeOrAuto
    """Within a slice: shards of the heads, the MLP and the vocabulary."""
    dcn_data_parallelism: SizeOrAuto
    """The same across slices."""
    dcn_fsdp_parallelism: SizeOrAuto
    """The same across slices."""
    dcn_context_parallelism: SizeOrAuto
    """The same across slices."""
    dcn_tensor_parallelism: SizeOrAuto
    """The same across slices."""
    num_slices: SizeOrAuto
    """-1 asks the devices."""
    sharding_tolerance: Amount
    """Refuse a model if a device holds this much more than its even share of the parameters."""
    shardy: bool
    """Partition with Shardy. False selects GSPMD where JAX still has it."""
    skip_jax_distributed_system: bool
    """Run as a lone process, whatever the environment says."""
    jax_distributed_initialization_timeout: Size
    """Seconds to wait for the other processes."""
    stall_timeout_seconds: Annotated[int, Field(ge=-1)]
    """End the job if a step or a save takes longer. 0: never. -1: 1800, but never when alone."""
    compile_topology: str
    """For `maxtext plan`: hardware such as v6e-256, v5p-128 or h100-8. Empty means this machine."""
    compile_topology_num_slices: SizeOrAuto
    """So many of those, joined over the data centre's network. -1 means one."""


class Reporting(Keys):
    """Reporting"""

    metrics_file: str
    """Append each step's metrics to this file too, as JSON Lines."""
    enable_tensorboard: bool
    """Write TensorBoard events into the run's folder."""
    enable_wandb: bool
    """Log to Weights & Biases. Needs the `wandb` extra; WANDB_MODE=offline needs no account."""
    wandb_project_name: str
    """Its project."""
    wandb_run_name: str
    """Its name for the run. Empty takes run_name."""
    enable_goodput_recording: bool
    """End the run by logging and tracking its goodput: the share of its time spent in steps."""
    monitor_goodput: bool
    """Also do so while it runs."""
    goodput_upload_interval_seconds: Positive
    """How often."""
    log_period: Size
    """Steps between uploads of metrics to gs://, and between lines under a progress bar."""
    log_config: bool
    """Log the keys that differ from their defaults."""
    debug_sharding: bool
    """Log each parameter's sharding."""
    profiler: Literal["", "xplane"]
    """xplane writes a trace for XProf."""
    skip_first_n_steps_for_profiler: Count
    """Steps before the trace."""
    profiler_steps: Size
    """Steps in the trace."""


class Scoring(Keys):
    """For `maxtext score`"""

    input_file: str
    """JSON Lines of {"text": ...} or {"tokens": [...]}, with optional "parents"."""
    output_file: str
    """Gets a line of {"tokens": [...], "logprobs": [...]} for each."""


class Generating(Keys):
    """For `maxtext generate`"""

    prompt: str
    """The text to continue."""
    use_chat_template: bool
    """Give the prompt as a user's turn, and generate the assistant's."""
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
    sample_after_training: bool
    """End a training run by generating once, with the keys above."""


class Exporting(Keys):
    """For `maxtext export`"""

    output_dir: str
    """A new or empty folder, for the Hugging Face model."""
    export_dtype: Literal["", Dtype, "float16"]
    """Empty: that of the Hugging Face model that the weights came from, or else weight_dtype."""
    export_shard_bytes: Annotated[int, Field(gt=0)]
    """The most in one safetensors file, unless a tensor alone is larger."""


MODEL_KEYS = [*Architecture.model_fields, *Lora.model_fields]
RECORDED_KEYS = [*MODEL_KEYS, *Tokenizer.model_fields]  # Weights bring these with them.


@dataclasses.dataclass(frozen=True)
class Invocation:
    command: str = ""  # For a shell, without the secret key.
    began: float = dataclasses.field(default_factory=time.monotonic)


class Config(
    Run,
    Data,
    Tokenizer,
    Architecture,
    Lora,  # type: ignore[valid-type, misc]
    Computation,
    Optimizer,
    Evaluation,
    Checkpoints,
    Devices,
    Reporting,
    FineTuning,
    Distilling,
    Scoring,
    Generating,
    Exporting,
):
    _invocation: Invocation | None = None

    @property
    def invocation(self) -> Invocation:
        return self._invocation or Invocation()

    def invoked_as(self, invocation: Invocation) -> "Config":
        copy = self.model_copy()
        copy._invocation = invocation
        return copy

    @property
    def is_distillation(self) -> bool:
        return bool(self.teacher_overrides or self.offline_data_dir)

    def public(self) -> dict[str, object]:
        """All keys but the secret one: what may be logged and saved."""
        return self.model_dump(exclude={"hf_access_token"})
