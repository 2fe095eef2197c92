"""Turns a model's adapters into PEFT's tensors and settings.

Where transformers keeps several of our matrices in one, as it does the experts' gate and up
projections, their adapters lie side by side in one of a larger rank, with zeros between them.
"""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtext.checkpoints.adapters import peft_layout
from maxtext.checkpoints.adapters.peft_layout import GATE_UP, INNER, A, B, module_of
from maxtext.checkpoints.huggingface import tensors
from maxtext.checkpoints.huggingface.tensors import Tensor
from maxtext.checkpoints.huggingface.write import Exporter, on_host
from maxtext.errors import UserError
from maxtext.models import params, targets
from maxtext.models.config import Target
from maxtext.models.family import Settings
from maxtext.models.params import EMBEDDING, HEAD
from maxtext.models.targets import Matrix
from maxtext.models.weights import Role, Tree

_FUSED = f"experts.{GATE_UP}", "experts.down_proj"  # The experts' parameters in transformers 5.


@dataclasses.dataclass(frozen=True)
class PeftExporter:
    """Describes a model with LoRA as PEFT would.

    Attributes:
      exporter: of the whole model.
      has_tables: the embedding and the head differ from the base's, and are saved too.
      prefixes: for a start of the usual tensors' names, what the base's modules have instead.
    """

    exporter: Exporter
    has_tables: bool
    prefixes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def settings(self, base: str | None) -> Settings:
        """Returns adapter_config.json. It omits unused settings, so an older PEFT can read it."""
        model, plan = self.exporter.model, self._plan()
        rank, scale = model.config.options.lora_rank, model.config.options.lora_scale
        alpha = float(f"{scale * rank:.15g}")
        alpha = int(alpha) if alpha.is_integer() else alpha
        firsts = {name: next(iter(parts.values())) for name, parts in plan.items()}
        modules = [module_of(name) for name, x in firsts.items() if x.weight.role is Role.MATRIX]
        parameters = [name for name, x in firsts.items() if x.weight.role is not Role.MATRIX]
        settings: Settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "inference_mode": True,
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": any(x.stored.inputs_first for x in firsts.values() if not x.experts),
            "target_modules": self._shortened(modules),
        }
        if parameters:
            settings["target_parameters"] = parameters
        widths = {
            re.escape(name.removesuffix(".weight").rpartition(".")[2]): x.stored.parts
            for name, x in firsts.items()
            if x.stored.parts > 1
        }
        if widths:
            settings["rank_pattern"] = {name: rank * parts for name, parts in widths.items()}
            settings["alpha_pattern"] = {name: alpha * parts for name, parts in widths.items()}
        if self.has_tables:
            names = (module_of(self._table_name(path)) for path in (EMBEDDING, HEAD))
            settings["modules_to_save"] = [name.rpartition(".")[2] for name in names]
            if model.config.head.tied:
                settings["ensure_weight_tying"] = True
        return settings

    def tensors(self, values: Tree) -> dict[str, np.ndarray]:
        """Returns PEFT's tensors by name, in float32. Every process must call it."""
        model, plan, result = self.exporter.model, self._plan(), {}
        stacking, every = model.stacking, targets.matrices(model)
        adapters = params.select(values, params.with_role(model.weights, Role.ADAPTER))
        halves = {}
        for path, array in params.flatten(adapters).items():
            at, whole = stacking.locate(path), on_host(array)
            assert at
            is_stacked = at.repeat is None
            for i, layer in enumerate(at.layers):
                halves[layer, at.name] = whole[:, i] if is_stacked else whole
        for name, parts in plan.items():
            stem = module_of(name)
            if name.endswith(GATE_UP) and f"{stem}.down_proj" in plan:
                stem += INNER
            result[stem + A], result[stem + B] = self._joined(parts, every, halves)
        for path in (EMBEDDING, HEAD) * self.has_tables:
            own = EMBEDDING if model.config.head.tied else path
            table = self._exported(own, on_host(params.subtree(values, own)))
            result[self._table_name(path)] = table.T if own == HEAD else table
        return {peft_layout.PREFIX + name: x for name, x in result.items()}

    def _joined(
        self, parts: Mapping[Target, Tensor], every: Mapping[Target, Matrix], halves: Mapping
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns PEFT's two matrices for the targets that share a tensor."""
        first, rank = next(iter(parts.values())), self.exporter.model.config.options.lora_rank
        sizes, width = peft_layout.sizes(first), rank * first.stored.parts
        a = np.zeros((sizes.experts, sizes.inputs, width), np.float32)
        b = np.zeros((sizes.experts, width, sizes.outputs), np.float32)
        for target, tensor in parts.items():
            stem = target.module + ("_" if tensor.experts else "/")
            down, up = (halves[target.layer, stem + half] for half in ("lora_a", "lora_b"))
            up = self._exported(every[target].name, up)
            own = slice(tensor.stored.part * rank, (tensor.stored.part + 1) * rank)
            a[..., own] = down.reshape(len(a), -1, rank)
            b[:, own, peft_layout.own_outputs(tensor)] = up.reshape(len(b), rank, -1)
        return peft_layout.to_peft(a, b)

    def _plan(self) -> dict[str, dict[Target, Tensor]]:
        """Returns the targets, by the name of the parameter that holds them in transformers."""
        plan: dict[str, dict[Target, Tensor]] = collections.defaultdict(dict)
        for target, matrix in targets.adapted(self.exporter.model).items():
            tensor = self._tensor(target, matrix)
            plan[tensors.renamed(tensor.stored.name, self.prefixes)][target] = tensor
        return dict(plan)

    def _tensor(self, target: Target, matrix: Matrix) -> Tensor:
        """Returns a matrix as transformers holds it, which for a mixture is not how it is saved."""
        layout = self.exporter.layout
        choices = tensors.choices(layout, matrix.name, target.layer)
        if matrix.weight.role is Role.EXPERTS:
            choices = [own for own in choices if own.name.endswith(_FUSED)]
        if not choices:
            raise UserError(
                f"export_format=peft cannot hold an adapter for the experts of {layout.class_name}"
                "; use export_format=huggingface, which merges it"
            )
        return Tensor(choices[-1], matrix.weight)  # A format lists that last.

    def _shortened(self, modules: list[str]) -> list[str]:
        """Returns the modules' last names, such as "q_proj", if those choose no other module."""
        model = self.exporter.model
        if self.prefixes or model.config.decoder.mixtures:  # PEFT would find others by those names.
            return modules
        every = targets.matrices(model).items()
        others = {module_of(self._tensor(*own).stored.name) for own in every} - set(modules)
        last = {name.rpartition(".")[2] for name in modules}
        return modules if any(name.rpartition(".")[2] in last for name in others) else sorted(last)

    def _table_name(self, path: str) -> str:
        return tensors.renamed(tensors.usual_name(self.exporter.layout, path), self.prefixes)

    def _exported(self, name: str, x: Any) -> np.ndarray:
        return self.exporter.layout.export_weight(self.exporter.architecture, name, x)
