"""The configs of a teacher and of the loss against it, from the flat keys."""

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.models.config import ModelConfig
from maxtext.training.distillation import DistillationConfig, Ramp


def teacher_keys(c: Config) -> Config:
    return c.model_copy(update=c.teacher_overrides | {"enable_dropout": False})


def loss_config(c: Config, student: ModelConfig, teacher: ModelConfig | None) -> DistillationConfig:
    alpha, temperature, beta = (_ramp(c, f"distill_{x}") for x in ("alpha", "temperature", "beta"))
    if c.distill_layer_indices and beta.stays(0):
        raise UserError("distill_layer_indices is for the feature loss; set distill_beta above 0")
    return DistillationConfig(
        alpha,
        temperature,
        beta,
        layers=() if beta.stays(0) else _layers(c, student, teacher),
        cosine=c.distill_feature_loss_type == "cosine",
        z_multiplier=c.z_loss_multiplier,
        teacher_precision=teacher_keys(c).matmul_precision,
    )


def _ramp(c: Config, key: str) -> Ramp:
    start, end, shape = (getattr(c, key + suffix) for suffix in ("", "_end", "_schedule"))
    if shape != "constant" and end is None:
        raise UserError(f"{key}_schedule={shape} needs {key}_end")
    if shape == "constant" and end not in (None, start):
        raise UserError(f"{key}_end={end} needs {key}_schedule=linear or cosine")
    return Ramp(start, start if end is None else end, shape == "cosine")


def _layers(c: Config, student: ModelConfig, teacher: ModelConfig | None) -> tuple[int, ...]:
    if teacher is None:
        raise UserError("distill_beta needs a teacher's features, and offline_data_dir has none")
    if student.block.width != teacher.block.width:
        raise UserError(
            f"distill_beta compares features, but the student is {student.block.width} wide and "
            f"the teacher {teacher.block.width}; set distill_beta=0, or change base_emb_dim"
        )
    layers = c.distill_layer_indices or range(max(student.layers, teacher.layers))
    if max(layers) >= (shared := min(student.layers, teacher.layers)):
        raise UserError(
            f"the student has {student.layers} layers and the teacher {teacher.layers}; give "
            f"distill_layer_indices below {shared}"
        )
    return tuple(layers)
