"""The rules for the keys that train a mixture of experts."""

from collections.abc import Iterator

from maxtext.configs.schema import Config, Routing
from maxtext.models import families


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses to move the routers' biases beside adapters, which train nothing else."""
    if c.routed_bias_update_rate and _has_balancing_bias(c) and getattr(c, "lora.enable_lora"):
        yield (
            f"routed_bias_update_rate={c.routed_bias_update_rate:g} would move the routers' "
            "biases, which lora.enable_lora freezes; set routed_bias_update_rate=0"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns those of the keys that the model, or another key, leaves nothing to do."""
    if c.num_experts == 1:
        return dict.fromkeys(Routing.model_fields, "the model has no experts to choose among")
    idle = {}
    if c.sparse_matmul:
        idle["capacity_factor"] = "no token is dropped unless sparse_matmul=False, as in MaxText"
    elif c.capacity_factor <= 0:
        idle["sparse_matmul"] = (
            "tokens are always sorted by expert; it only lets capacity_factor act"
        )
    if not _has_balancing_bias(c):
        idle["routed_bias_update_rate"] = "only deepseek with routed_bias=True has such a bias"
    if c.decoder_block in ("qwen3_moe", "qwen3_next", "qwen3_5") and not c.mlp_only_layers:
        idle["base_mlp_dim"] = "every layer has experts, whose width is base_moe_mlp_dim"
    return idle


def _has_balancing_bias(c: Config) -> bool:
    """Asks the family, as a user's own may derive from DeepSeek, whose router has these keys."""
    return c.routed_bias and "n_routing_groups" in families.get(c.decoder_block).keys
