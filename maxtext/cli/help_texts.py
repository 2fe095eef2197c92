"""What `--help` says of each command that takes a config. A test runs the examples."""

import dataclasses

from maxtext.configs import schema
from maxtext.configs.scale_keys import Diloco, Pipelining
from maxtext.keys import Keys
from maxtext.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Help:
    """One command's help.

    Attributes:
      about: what it does, in a sentence or three.
      example: lines for a shell, which run in an empty folder.
      main_keys: the dozen that most users need, separated by spaces.
      groups: the keys that it reads, beside the groups of its row in the table of commands.
    """

    about: str
    example: tuple[str, ...]
    main_keys: str
    groups: tuple[type[Keys], ...]


_DATA = schema.Data, schema.Tokenizing
_LORA = schema.Lora, schema.Adapters
_WEIGHTS = Architecture, *_LORA, schema.Custom
_MODEL = *_WEIGHTS, schema.Computation, schema.TpuTiles, schema.Devices, Pipelining
_STEP = schema.Run, *_DATA, *_MODEL, schema.CustomRemat, schema.Routing, schema.Optimizer, Diloco
_RUN = *_STEP, schema.Evaluation, schema.Checkpoints, schema.Reporting, schema.Generating
_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEACHER = (
    "maxtext train demo.yml steps=20 run_name=teacher",
    "teacher=teacher_overrides.load_parameters_path=maxtext_output/teacher",
)
_DATA_KEYS = (
    "dataset_type train_files eval_files hf_path train_data_columns tokenizer_type tokenizer_path "
    "max_documents data_cache_dir"
)

HELP = {
    "train": Help(
        "Pre-trains a model on text, or resumes the run of that name. With no arguments it trains "
        "a small demo; without a file, the defaults are MaxText's.",
        ("maxtext train demo.yml steps=20 run_name=first",),
        "run_name base_output_directory model_name load_parameters_path dataset_type train_files "
        "tokenizer_path steps per_device_batch_size max_target_length learning_rate "
        "checkpoint_period",
        _RUN,
    ),
    "sft": Help(
        "Fine-tunes a model on conversations, or on trees of tokens. It trains on the assistant's "
        "turns, and resumes the run of that name.",
        (
            """echo '{"prompt": "Who are you?", "completion": "A parrot."}' > chats.jsonl""",
            f"maxtext sft load_parameters_path={_SMALL} \\",
            "  train_files=chats.jsonl",
        ),
        "load_parameters_path train_files run_name eval_fraction eval_interval num_epoch "
        "per_device_batch_size max_target_length learning_rate lora.enable_lora lora.lora_rank "
        "chat_template_path",
        _RUN,
    ),
    "distill": Help(
        "Trains a student on a teacher's predictions, from the teacher itself or from its stored "
        "logits. A key counts for both models, unless it is one of their overrides.",
        (*_TEACHER, "maxtext distill demo.yml $teacher steps=20 run_name=student"),
        "run_name teacher_overrides student_overrides offline_data_dir distill_alpha "
        "distill_temperature dataset_type train_files steps per_device_batch_size "
        "max_target_length learning_rate",
        _RUN,
    ),
    "dpo": Help(
        "Tunes a model to prefer the chosen answer of each pair to the rejected one. A pair's "
        "prompt is computed once. It resumes the run of that name.",
        (
            """echo '{"prompt": "Snow is", "chosen": " icy", "rejected": " red"}' > pairs.jsonl""",
            f"maxtext dpo load_parameters_path={_SMALL} \\",
            "  train_files=pairs.jsonl enable_checkpointing=False",
        ),
        "load_parameters_path train_files run_name eval_fraction dpo.algo dpo.dpo_beta num_epoch "
        "per_device_batch_size max_target_length learning_rate lora.enable_lora lora.lora_rank",
        _RUN,
    ),
    "rl": Help(
        "Draws several completions of each prompt, and trains the model towards those that your "
        "reward functions score higher. It resumes the run of that name.",
        (
            """echo '{"prompt": "The sky is"}' > prompts.jsonl""",
            "echo 'def short(completions): return [-len(x) for x in completions]' > rewards.py",
            f"maxtext rl load_parameters_path={_SMALL} \\",
            "  train_files=prompts.jsonl \\",
            "  reward_functions_path=rewards.py reward_functions=short \\",
            "  max_prefill_predict_length=16 max_target_length=24 enable_checkpointing=False",
        ),
        "load_parameters_path train_files run_name reward_functions_path reward_functions "
        "batch_size rl.num_generations rl.grpo_beta max_prefill_predict_length max_target_length "
        "learning_rate eval_fraction",
        _RUN,
    ),
    "teacher-logits": Help(
        "Stores a teacher's top logits for the rows that `maxtext distill` would train on. That "
        "then needs no teacher. Started again, it goes on where it stopped.",
        (*_TEACHER, "maxtext teacher-logits demo.yml $teacher steps=5 offline_data_dir=logits"),
        "teacher_overrides offline_data_dir top_k dataset_type train_files steps "
        "per_device_batch_size max_target_length",
        (schema.Run, *_DATA, *_MODEL, schema.FineTuning),
    ),
    "generate": Help(
        "Continues a prompt, or answers a user's turn, and streams the text to standard output. "
        'With input_file it answers rows of "prompt", "messages" or "tokens", many at once.',
        (
            f"maxtext generate load_parameters_path={_SMALL} \\",
            "  use_chat_template=True prompt=Hello max_new_tokens=20",
            """echo '{"prompt": "The sky is"}' > prompts.jsonl""",
            f"maxtext generate load_parameters_path={_SMALL} \\",
            "  input_file=prompts.jsonl output_file=answers.jsonl max_new_tokens=20",
        ),
        "load_parameters_path prompt use_chat_template input_file output_file max_new_tokens "
        "system_prompt stop_strings num_return_sequences decode_sampling_strategy "
        "decode_sampling_temperature decode_sampling_nucleus_p",
        (schema.Generating, schema.Tokenizing, *_MODEL),
    ),
    "chat": Help(
        "Talks to a model, turn by turn. It streams each answer, and computes no turn twice.",
        (f"echo Hello | maxtext chat load_parameters_path={_SMALL} \\", "  max_new_tokens=20"),
        "load_parameters_path lora.lora_restore_path system_prompt max_new_tokens "
        "decode_sampling_strategy decode_sampling_temperature decode_sampling_top_k "
        "decode_sampling_nucleus_p",
        (schema.Generating, schema.Tokenizing, *_MODEL),
    ),
    "eval": Help(
        "Gives a model's loss, perplexity and accuracy on files. With tasks, it runs "
        "lm-evaluation-harness, and computes what questions share only once.",
        (
            """echo '{"text": "The sky is blue."}' > held_out.jsonl""",
            f"maxtext eval load_parameters_path={_SMALL} \\",
            "  eval_files=held_out.jsonl output_file=loss.json",
        ),
        "load_parameters_path lora.lora_restore_path eval_files output_file max_target_length "
        "tasks task_include_path num_fewshot task_limit",
        (*_DATA, schema.FineTuning, *_MODEL),
    ),
    "export": Help(
        "Writes a model with its tokenizer and a model card: as a Hugging Face folder or a GGUF "
        "file, with any adapter merged, or as an adapter for PEFT.",
        (f"maxtext export load_parameters_path={_SMALL} output_dir=copy",),
        "load_parameters_path output_dir export_format export_dtype export_shard_bytes "
        "lora.lora_restore_path model_name tokenizer_path",
        (schema.Tokenizing, *_WEIGHTS),
    ),
    "score": Help(
        "Gives each token of a JSON Lines file its log-probability under a model.",
        (
            """echo '{"text": "The sky is blue."}' > in.jsonl""",
            f"maxtext score load_parameters_path={_SMALL} \\",
            "  input_file=in.jsonl output_file=out.jsonl",
        ),
        "load_parameters_path input_file output_file dtype model_name tokenizer_path",
        (schema.Tokenizing, *_MODEL),
    ),
    "prepare": Help(
        "Tokenises a job's data into the cache, so that the job starts at once. It takes the "
        "job's arguments, and builds no model.",
        ("maxtext prepare demo.yml max_documents=20",),
        _DATA_KEYS,
        _DATA,
    ),
    "inspect": Help(
        "Shows a job's data: its counts, a histogram of its lengths, and the first row. It takes "
        "the job's arguments, and builds no model.",
        ("maxtext inspect demo.yml max_documents=20",),
        f"{_DATA_KEYS} max_target_length packing",
        _DATA,
    ),
    "plan": Help(
        "Compiles a job's step for this machine or for absent hardware, without weights or data. "
        "It says whether the step fits, and what to change first. It takes the job's arguments.",
        ("maxtext plan demo.yml per_device_batch_size=64",),
        "compile_topology compile_topology_num_slices compiled_trainstep_file model_name "
        "per_device_batch_size max_target_length remat_policy ici_fsdp_parallelism "
        "ici_tensor_parallelism dcn_fsdp_parallelism optimizer_memory_host_offload",
        _STEP,
    ),
}
