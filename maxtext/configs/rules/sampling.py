"""Rules for drawing tokens, in `maxtext generate` and at the end of a run."""

from collections.abc import Iterator

from maxtext.configs.schema import Config


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses a sample that could not be drawn, before the run has trained for it."""
    if c.sample_after_training:
        yield from conflicts(c)
        yield from conflicts_of_one_prompt(c)


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of forking, if nothing forks."""
    if not c.parallel_threads:
        return dict.fromkeys(["fork_threads", "force_conclusion"], "parallel_threads is off")
    return {} if c.fork_threads else {"force_conclusion": "fork_threads is off"}


def conflicts_of_one_prompt(c: Config) -> Iterator[str]:
    """Refuses a system_prompt beside a `prompt` that is plain text."""
    if c.system_prompt and not c.use_chat_template:
        yield "system_prompt needs use_chat_template=True, as plain text has no system message"


def conflicts(c: Config) -> Iterator[str]:
    """Refuses the keys that decode_sampling_strategy lacks, or would not read."""
    if any("\ud800" <= character <= "\udfff" for character in c.system_prompt):
        yield "system_prompt is not valid text; give it as UTF-8"
    strategy, top_k = c.decode_sampling_strategy, c.decode_sampling_top_k
    top_p, needs = c.decode_sampling_nucleus_p, f"decode_sampling_strategy={strategy} needs"
    if strategy in ("topk", "composite"):
        if top_k < 1:
            yield f"{needs} decode_sampling_top_k: 1 or more"
    elif top_k > 0:
        yield "decode_sampling_top_k needs decode_sampling_strategy=topk"
    if strategy in ("nucleus", "composite"):
        if not 0 < top_p <= 1:
            yield f"{needs} decode_sampling_nucleus_p: above 0, and up to 1"
    elif top_p != -1:
        yield "decode_sampling_nucleus_p needs decode_sampling_strategy=nucleus"
    if strategy == "greedy" and c.decode_sampling_temperature not in (0, 1):
        yield "decode_sampling_temperature needs decode_sampling_strategy=weighted"
    if c.num_return_sequences > 1 and (strategy == "greedy" or not c.decode_sampling_temperature):
        yield (
            f"num_return_sequences={c.num_return_sequences} would give equal answers; set "
            "decode_sampling_strategy=weighted, with a decode_sampling_temperature above 0"
        )
