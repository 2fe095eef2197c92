"""Rules for `maxtext distill`: its teacher, its schedules and its feature loss."""

from collections.abc import Iterator

from maxtext.configs import loader, schema
from maxtext.configs.rules import model
from maxtext.configs.schema import Config
from maxtext.configs.teacher import has_teacher, teacher_config


def obstacles(c: Config) -> Iterator[str]:
    """Refuses a job without a teacher, or with sizes that its teacher's logits might not have."""
    if c.automatic_sizes:
        yield "automatic_sizes is for `maxtext sft`; give the sizes themselves"
    if not has_teacher(c):
        yield (
            "there is no teacher: set teacher_overrides.load_parameters_path to its weights. "
            "`maxtext distill` can also take its stored logits, from offline_data_dir"
        )


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses a loss that cannot be computed."""
    for key in "distill_alpha", "distill_temperature", "distill_beta":
        start, end, shape = (getattr(c, key + suffix) for suffix in ("", "_end", "_schedule"))
        if shape != "constant" and end is None:
            yield f"{key}_schedule={shape} needs {key}_end"
        if shape == "constant" and end not in (None, start):
            yield f"{key}_end={end} needs {key}_schedule=linear or cosine"
    compares_features = c.distill_beta or c.distill_beta_end
    if c.distill_layer_indices and not compares_features:
        yield "distill_layer_indices is for the feature loss; set distill_beta above 0"
    if c.offline_data_dir:
        if compares_features:
            yield "distill_beta needs a teacher's features, and offline_data_dir has none"
    elif c.teacher_overrides:
        teacher = teacher_config(c)
        students, theirs = (
            [*model.obstacles_to_a_model(x), *model.obstacles_to_a_step(x)] for x in (c, teacher)
        )
        yield from (f"teacher_overrides: {x}" for x in theirs if x not in students)
        yield from _vocabulary(c, teacher)
        yield from _features(c, teacher) if compares_features else ()


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses a teacher without weights, which a plan does not need."""
    yield from idle_fine_tuning(c)
    if c.teacher_overrides and not c.offline_data_dir:
        yield from missing_weights(c)


def idle_fine_tuning(c: Config) -> Iterator[str]:
    """Refuses the keys of fine-tuning, if the data is not read as examples."""
    if not c.use_sft:
        for key in loader.changed_names(c, schema.FineTuning):
            yield f"{key} needs use_sft=True: start from post_train/distillation-sft.yml"


def missing_weights(c: Config) -> Iterator[str]:
    """Refuses a teacher whose weights are not named."""
    if not any(map(c.teacher_overrides.get, ("load_parameters_path", "lora.lora_restore_path"))):
        yield (
            "the teacher has no weights: set teacher_overrides.load_parameters_path to a "
            "checkpoint, a Hugging Face folder or a hub name"
        )


def _vocabulary(student: Config, teacher: Config) -> Iterator[str]:
    """With parallel_threads, the job compares them once the tokenizer has made them grow."""
    may_grow = student.parallel_threads or teacher.parallel_threads
    if teacher.vocab_size != student.vocab_size and not may_grow:
        yield (
            f"teacher_overrides: the teacher has vocab_size={teacher.vocab_size} and the student "
            f"{student.vocab_size}; distilling needs one vocabulary, so give the student the "
            "teacher's"
        )


def _features(student: Config, teacher: Config) -> Iterator[str]:
    if student.width != teacher.width:
        yield (
            f"distill_beta compares features, but the student is {student.width} wide and the "
            f"teacher {teacher.width}; set distill_beta=0, or make base_emb_dim equal "
            "teacher_overrides.base_emb_dim"
        )
    shared, deepest = sorted([student.layers, teacher.layers])
    if max(student.distill_layer_indices or range(deepest)) >= shared:
        yield (
            f"the student has {student.layers} layers and the teacher {teacher.layers}; give "
            f"distill_layer_indices below {shared}, or change base_num_decoder_layers or "
            "teacher_overrides.base_num_decoder_layers"
        )
