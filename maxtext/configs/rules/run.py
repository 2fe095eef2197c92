"""Rules for a run: its name, and what it starts from."""

from collections.abc import Iterator

from maxtext.configs.schema import Config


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
