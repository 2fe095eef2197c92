"""Rules for a run: its name, what it starts from, and its checkpoints."""

from collections.abc import Iterator

from maxtext.configs.schema import Config

_OF_SAVING = (
    *("checkpoint_period", "checkpoint_period_seconds", "max_num_checkpoints_to_keep"),
    *("save_checkpoint_on_start", "save_checkpoint_on_completion", "async_checkpointing"),
    *("checkpoint_storage_use_ocdbt", "checkpoint_storage_use_zarr3", "keep_best_checkpoint"),
)


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses keys that do not name one run, and at most one thing to start from."""
    if not c.run_name:
        yield (
            "run_name is required: it names the run's folder. Add run_name=my_run, unless the job "
            "will have JOBSET_NAME, as under XPK"
        )
    if c.run_name.startswith("/") or ".." in c.run_name.split("/"):
        yield f"run_name={c.run_name} must stay inside base_output_directory"
    if c.load_parameters_path and c.load_full_state_path:
        yield "load_parameters_path and load_full_state_path are both set; choose one"
    if getattr(c, "lora.lora_restore_path").rstrip("/").endswith("/model_params"):
        yield (
            "lora.lora_restore_path names a checkpoint of MaxText's, whose adapters are not read. "
            "Convert it to PEFT's format with MaxText's to_huggingface, and name that folder"
        )
    has_base = c.load_parameters_path or getattr(c, "lora.lora_restore_path")
    if getattr(c, "lora.keep_base") == "never" and not has_base:
        yield "lora.keep_base=never needs a base to refer to; set load_parameters_path"


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of saving, if nothing is saved, or no adapter."""
    if not c.enable_checkpointing:
        return dict.fromkeys([*_OF_SAVING, "lora.keep_base"], "enable_checkpointing is off")
    if getattr(c, "lora.enable_lora") or getattr(c, "lora.lora_restore_path"):
        return {}
    return {"lora.keep_base": "lora.enable_lora is off"}
