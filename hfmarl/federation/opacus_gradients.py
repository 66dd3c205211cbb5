"""The same sums as `gradients`, one follower at a time, with Opacus doing the per-episode work."""

import math
import warnings
from types import SimpleNamespace

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from hfmarl.federation.gradients import Experience, Models
from hfmarl.learning.network import Architecture
from hfmarl.privacy.mechanism import clip_weights

# Opacus's hooks on a first layer always set this off, because its inputs need no gradient.
warnings.filterwarnings("ignore", message="Full backward hook is firing")


class _Module(nn.Module):
    """One follower's network in plain torch layers. Each layer reads its inputs and its constants."""

    def __init__(self, architecture: Architecture, weights: Tensor, context: Tensor) -> None:
        super().__init__()
        self.layers, self.context = architecture.layers, context
        self.linears = nn.ModuleList()
        for layer, matrix, bias in architecture.split(weights):
            # Built on the meta device, so that no initialiser draws from torch's global generator.
            linear = nn.Linear(layer.columns + layer.constants, layer.outputs, bias=False, device="meta")
            linear.weight = nn.Parameter(torch.cat([matrix, bias], 1))
            self.linears.append(linear)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for index in range(1, len(self.layers) - 1):
            hidden = self._apply_layer(index, hidden).relu()
        return self._apply_layer(0, inputs) + self._apply_layer(-1, hidden)

    def _apply_layer(self, index: int, inputs: Tensor) -> Tensor:
        layer = self.layers[index]
        constants = self.context[-layer.constants :].expand(*inputs.shape[:2], -1)
        gated = [inputs * gate for gate in self.context[-layer.gates :]]
        return layer.gain * self.linears[index](torch.cat([*gated, constants], 2))


def opacus_clipped_sum(
    models: Models,
    experience: Experience,
    clip: float | None,
    critic_pass: list[Tensor] | None = None,
    *,
    order: int = 2,
) -> Tensor:
    with torch.enable_grad():
        rows = range(len(models.weights))
        return torch.stack([_follower_sum(models, experience, clip, order, row) for row in rows])


def _follower_sum(models: Models, experience: Experience, clip: float | None, order: int, row: int) -> Tensor:
    schema, objective = models.schema, experience.objective.part(followers=slice(row, row + 1))
    actor_weights, critic_weights = models.weights[row].split([schema.actor.size, schema.critic.size])
    actor = _Module(schema.actor, actor_weights, models.context[row])
    critic = _Module(schema.critic, critic_weights, models.context[row])
    # Input shaped [episode, step, feature] and a summed loss make Opacus's sample one whole episode.
    both = GradSampleModule(nn.ModuleList([actor, critic]), loss_reduction="sum")

    def run(module: _Module, inputs: Tensor) -> Tensor:
        by_episode = inputs[row].unflatten(1, objective.columns).permute(2, 1, 0)
        return module(by_episode).permute(2, 1, 0)[None]

    kind = schema.action_kind
    outputs = run(actor, experience.actor_inputs) + kind.output_offset(models.action_mask[row])[:, None, None]
    values = run(critic, experience.critic_inputs)
    torch.autograd.backward(
        [outputs, values],
        [objective.policy_gradient(kind, outputs.detach()), objective.value_gradient(values.detach())],
    )

    # Only Opacus's clipping is used; `Release.mean` adds the noise, in float64, for every engine.
    optimiser = DPOptimizer(
        # It reads only the parameters, and building a torch optimiser would load 50 MB of compiler.
        SimpleNamespace(param_groups=[{"params": list(both.parameters())}]),
        noise_multiplier=0,
        max_grad_norm=math.inf if clip is None else clip,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    norms = torch.cat([sample.flatten(1) for sample in optimiser.grad_samples], 1).norm(order, dim=1)
    for sample in optimiser.grad_samples:
        # One episode's NaN would otherwise spread to the whole sum.
        sample[~norms.isfinite()] = 0
        if order == 1:
            # Opacus clips in L2 only, which leaves alone what is within the same bound in L1.
            sample *= clip_weights(norms, clip)[:, None, None]
    optimiser.clip_and_accumulate()

    parts = []
    for layer, weight in zip([*actor.layers, *critic.layers], optimiser.params, strict=True):
        parts += [part.flatten() for part in weight.summed_grad.split([layer.columns, layer.constants], 1)]
    # The hooks tie modules and tensors in cycles, which would wait for the garbage collector.
    both.to_standard_module()
    return torch.cat(parts)
