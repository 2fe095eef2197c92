"""Finds the keys of remat_policy=custom that name activations which the model does not have."""

from maxtext.configs.schema import Config, CustomRemat


def idle_keys(c: Config) -> dict[str, str]:
    """Returns all of those keys under another policy, and else those of absent tensors."""
    if c.remat_policy != "custom":
        return dict.fromkeys(CustomRemat.model_fields, "they are for remat_policy=custom")
    idle = {}
    if c.decoder_layer_input == "remat":
        idle["decoder_layer_input"] = "a block is computed again from its input, which is kept"
    if c.attention == "dot_product":
        idle["context"] = "attention=dot_product has no kernel whose output could be kept"
    if not c.fused_qkv:
        idle["qkv_proj"] = "without fused_qkv the keys are query_proj, key_proj and value_proj"
    if c.attention_type != "mla":
        latents = "query_wa_proj", "kv_wa_proj", "mla_q", "mla_kv"
        idle |= dict.fromkeys(latents, "the model has no latent attention")
    elif not c.q_lora_rank:
        idle |= dict.fromkeys(["query_wa_proj", "mla_q"], "the queries have no latent")
    if len(c.mlp_activations) == 1:
        idle |= dict.fromkeys(["mlpwi_0", "mlpwi_1"], "the MLP has one input projection, mlpwi")
    elif len(c.mlp_activations) == 2:
        idle["mlpwi"] = "the MLP has two input projections, mlpwi_0 and mlpwi_1"
    if c.num_experts == 1:
        idle |= dict.fromkeys(["moe_mlpwi_0", "moe_mlpwi_1", "moe_mlpwo"], "there are no experts")
    return idle
