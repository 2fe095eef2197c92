"""Builds the model from the config, and checks that it can run on the mesh."""

import dataclasses
import logging
import math

import jax
from jax.sharding import Mesh

from maxtext.configs import schema
from maxtext.configs.rules import lora as lora_rules
from maxtext.configs.rules import mesh as mesh_rules
from maxtext.configs.rules import model as model_rules
from maxtext.configs.schema import Config
from maxtext.errors import RunError, UserError, refuse
from maxtext.jobs.builders import pipeline, tiles
from maxtext.models import families, params, remat, targets
from maxtext.models.config import HeadConfig, ModelConfig
from maxtext.models.layers.base import LayerOptions
from maxtext.models.model import Model
from maxtext.models.weights import Role
from maxtext.parallel import matmul
from maxtext.parallel.mesh import COPIES, worth_naming
from maxtext.runtime import cluster
from maxtext.runtime.connection import listed
from maxtext_kernels import cpu, limits, selection
from maxtext_kernels.grouped import selection as grouped_selection
from maxtext_kernels.target import current_target

_MAX_UNROLLED = 16
# The values of `attention` that are MaxText's, and the backend that each one means here.
_ALIASES = dict.fromkeys(schema.AUTOMATIC_ATTENTION, "auto")
_ALIASES["dot_product"] = "reference"
_DESCRIPTIONS = {
    "cpu": f"cpu (C++ kernel, {cpu.INSTRUCTION_SETS[0]})",
    "gpu": "gpu (Pallas Mosaic GPU)",
    "triton": "triton (Pallas Triton)",
    "tpu": "tpu (Pallas TPU)",
    "cudnn": "cudnn",
    "xla": "xla (portable, blockwise)",
    "reference": "dot_product (dense reference)",
}
log = logging.getLogger(__name__)


def model_config(c: Config) -> ModelConfig:
    """Returns the model's config, for the current mesh. Raises UserError if keys conflict."""
    refuse([*model_rules.obstacles_to_a_model(c), *lora_rules.obstacles_to_a_model(c)])
    decoder = families.get(c.decoder_block).decoder(c)
    head_dtype = "float32" if c.logits_dot_in_fp32 else compute_dtype(c)
    head = HeadConfig(
        tied=c.logits_via_embedding,
        normalize=c.logits_via_embedding and c.normalize_embedding_logits,
        dtype=head_dtype,
        rounding=c.tied_head_dtype if c.logits_via_embedding and c.tied_head_dtype else head_dtype,
    )
    rank, scale = _lora_rank_and_scale(c)
    backend = _ALIASES.get(c.attention, c.attention)
    options = LayerOptions(
        c.quantization,
        rank,
        scale,
        backend,
        tiles.wanted_tiles(c),
        balance_weight=c.load_balance_loss_weight / max(1, len(decoder.mixtures)),
        capacity_factor=0.0 if c.sparse_matmul else max(0.0, c.capacity_factor),
        weight_qtype=(qtype := getattr(c, "lora.lora_weight_qtype") or ""),
        weight_tile=(qtype and getattr(c, "lora.lora_tile_size")) or 0,
    )
    config = ModelConfig(
        width=c.width,
        vocab_size=c.vocab_size,
        learned_positions=max(0, c.trainable_position_size),
        decoder=decoder,
        head=head,
        options=options,
        one_hot_lookup=c.use_iota_embed,
        dropout_rate=c.dropout_rate if c.enable_dropout else 0.0,
        dtype=compute_dtype(c),
        weight_dtype=c.weight_dtype,
        scan_layers=c.scan_layers,
        # On a CPU, XLA copies all that a scan saves for the backward pass. Without remat that is
        # a sixth of the step, and worth the longer compilation of an unrolled scan.
        unroll=c.remat_policy == "none" and c.layers <= _MAX_UNROLLED and matmul.on_single_cpu(),
        remat=remat_policy(c),
        linen=not (c.enable_nnx and c.pure_nnx and c.pure_nnx_decoder),
        pipeline=pipeline.pipeline(c),
    )
    if not (pattern := getattr(c, "lora.lora_module_path")):
        return config
    chosen = targets.matching(Model(config), pattern)
    options = dataclasses.replace(options, lora_modules=frozenset(own.module for own in chosen))
    return dataclasses.replace(config, options=options, lora_targets=chosen)


def compute_dtype(c: Config) -> str:
    """Returns the dtype of activations. A job that trains has already replaced `auto`."""
    return inference_dtype() if c.dtype == schema.AUTO else c.dtype


def inference_dtype() -> str:
    """Returns the dtype that `auto` means on the current mesh, when a model is not trained."""
    return "float32" if current_target().platform == "cpu" else "bfloat16"


def remat_policy(c: Config) -> remat.Policy | None:
    """Returns which activations a block keeps for the backward pass. None means all of them."""
    places = {tensor: getattr(c, tensor) for tensor in schema.CustomRemat.model_fields}
    return remat.policy("full" if c.remat_policy == schema.AUTO else c.remat_policy, places)


def validated_model(c: Config) -> Model:
    """Returns the model. Raises UserError if it cannot run on the current mesh."""
    model = Model(model_config(c))
    backend = model.config.options.attention_backend
    for problem in _attention_problems(c, model, is_causal=False):
        if cause := limits.obstacle(backend, problem, current_target()):
            raise UserError(f"attention={c.attention} {cause}; set attention=autoselected")
    for stack in model.stacking.stacks:
        stack.block.mixer.check_mesh()
        shards = jax.sharding.get_abstract_mesh().shape.get("expert", 1)
        refuse(mesh_rules.uneven_experts(stack.block.feed_forward.routed_experts, shards))
    return model


def build_model(c: Config, mesh: Mesh, is_causal: bool = False) -> Model:
    """Returns the validated model, and logs its size and the kernels that it will use.

    `is_causal` says whether the batches are plainly causal. It only decides which attention backend
    the log names, as the model itself takes any batch.
    """
    model, device = validated_model(c), mesh.devices.flat[0]
    backends = _attention_backends(c, model, is_causal)
    attention = " and ".join(_DESCRIPTIONS[backend] for backend in backends) or "none"
    if {"gpu", "triton", "tpu"} & set(backends) and device.platform == "cpu":
        attention += ", interpreted"
    log.info(
        "devices: %d x %s in %d process(es); mesh: %s",
        mesh.size,
        device.device_kind,
        jax.process_count(),
        describe_mesh(mesh),
    )
    parameters = model.parameter_count
    log.info("number parameters: %.3f billion (%s)", parameters / 1e9, f"{parameters:,}")
    log.info(
        "model: %s in Flax %s, %s, %s; attention: %s; dense layers: %s",
        c.decoder_block,
        "Linen" if model.config.linen else "NNX",
        "scanned" if c.scan_layers else "unscanned",
        model.config.dtype,
        attention,
        "C++ kernel" if matmul.on_single_cpu() and not c.quantization else "XLA",
    )
    remarks = (own.block.mixer.kernel_remark(model.config.options) for own in model.stacking.stacks)
    for remark in dict.fromkeys(filter(None, remarks)):
        log.info("%s", remark)
    if model.config.decoder.mixtures:
        log.info("experts: the grouped matmul's %s backend", _experts_backend(model))
    if (policy := model.config.remat) and policy.on_host and device.platform == "cpu":
        log.warning(
            "remat_policy=%s saves no memory by offloading here: a CPU's memory is the host's, "
            "so XLA keeps those tensors where they are",
            c.remat_policy,
        )
    return model


def _attention_backends(c: Config, model: Model, is_causal: bool) -> list[str]:
    """Returns the attention backends that the model will use, and checks the sa_block_* keys."""
    # Each backend's problem with the largest heads, which needs the most of a TPU's VMEM.
    widest: dict[str, limits.Problem] = {}
    for problem in _attention_problems(c, model, is_causal):
        if (backend := model.config.options.attention_backend) == "auto":
            backend = selection.choose(problem, current_target())
            _require_the_same_everywhere(backend, "attention", "set attention=xla")
        widest[backend] = max(widest.get(backend, problem), problem, key=lambda p: p.head_size)
    for backend in ["tpu"] if "tpu" in widest else list(widest)[:1]:
        tiles.check_tiles(c, backend, widest[backend])
    return list(widest)


def _experts_backend(model: Model) -> str:
    """Returns the backend of the experts' grouped matmul."""
    backend = grouped_selection.choose(current_target(), model.config.dtype)
    _require_the_same_everywhere(backend, "the experts", "leave them out of the job")
    return backend


def _require_the_same_everywhere(backend: str, purpose: str, remedy: str) -> None:
    """Raises RunError if the processes have chosen different backends.

    That happens when a kernel fails its self-test on only some hosts. They would then compile
    different steps, and hang while each waits for the other's share of XLA's autotuning.
    """
    chosen = [selection.BACKENDS[i] for (i,) in cluster.gather(selection.BACKENDS.index(backend))]
    if others := [rank for rank, own in enumerate(chosen) if own != chosen[0]]:
        raise RunError(
            f"{listed(others)} took the {chosen[others[0]]} backend for {purpose}, and process 0 "
            f"took {chosen[0]}, as a trial failed on some hosts. Run `maxtext doctor` on them, "
            f"or {remedy}"
        )


def describe_mesh(mesh: Mesh) -> str:
    """Returns the mesh's axes with their sizes, for a log line."""
    return ", ".join(f"{axis}={size}" for axis, size in worth_naming(mesh.shape).items())


def check_sharding(c: Config, model: Model, mesh: Mesh) -> None:
    """Raises UserError if the parameters are sharded less evenly than sharding_tolerance allows.

    A dimension that its mesh axis does not divide is not sharded, so each device holds all of it.
    """
    shards, excess = mesh.size // math.prod(mesh.shape[axis] for axis in COPIES), {}
    # Skip weights with these roles: they are small, and often cannot be split.
    roles = Role.ADAPTER, Role.BIAS, Role.ROUTER, Role.BALANCE, Role.SCALE, Role.FILTER
    small = params.with_role(model.weights, *roles, Role.OTHER)
    for path, leaf in params.flatten(model.abstract_params(mesh)).items():
        held = leaf.sharding.shard_shape(leaf.shape)
        described = f"{path} {list(leaf.shape)}: {leaf.sharding.spec}, {list(held)} on a device"
        if c.debug_sharding:
            log.info("sharding of %s", described)
        # Weights outside the pipeline may be replicated on every stage, as in MaxText.
        is_piped = (at := model.stacking.locate(path)) and at.stack in model.pipelined
        even = shards if is_piped else shards // mesh.shape["pipeline"]
        excess[described] = 0 if path in small else max(0, math.prod(held) * even - leaf.size)
    if (share := sum(excess.values()) / model.parameter_count) > c.sharding_tolerance:
        sizes = worth_naming(mesh.shape).items()
        *others, last = (f"{axis}={size}" for axis, size in sizes if axis not in COPIES)
        by_layer = ""
        if model.pipelined and not model.config.stores_layers_by_stage:
            by_layer = (
                ". With scan_layers=True and all layers in the pipeline, stages keep whole ones"
            )
        raise UserError(
            f"each device would hold {share:.1%} more than its share of the parameters, over "
            f"sharding_tolerance={c.sharding_tolerance}. The worst is "
            f"{max(excess, key=excess.__getitem__)}. Choose sizes that {', '.join(others)} and "
            f"{last} divide, or raise the tolerance{by_layer}"
        )


def _lora_rank_and_scale(c: Config) -> tuple[int, float]:
    keys = "lora.enable_lora", "lora.lora_rank", "lora.lora_alpha"
    enabled, rank, alpha = (getattr(c, key) for key in keys)
    if (rank or alpha) and not enabled:
        log.warning("lora.lora_rank and lora.lora_alpha do not act without lora.enable_lora=True")
    return (rank, (alpha or rank) / rank) if enabled else (0, 0.0)


def _attention_problems(c: Config, model: Model, is_causal: bool) -> list[limits.Problem]:
    """Returns the shapes that one device's attention kernel sees, for each kind of layer."""
    shape = jax.sharding.get_abstract_mesh().shape
    pieces, length = shape.get("context", 1), c.max_target_length
    rows = math.ceil(c.per_device_batch_size * shape.get("tensor", 1) * pieces)
    problems = (
        stack.block.mixer.attention_problem(rows, length, compute_dtype(c), is_causal)
        for stack in model.stacking.stacks
    )
    return [  # A row that is split among devices is never taken as causal.
        dataclasses.replace(problem, is_causal=problem.is_causal and pieces == 1)
        for problem in dict.fromkeys(filter(None, problems))
    ]
