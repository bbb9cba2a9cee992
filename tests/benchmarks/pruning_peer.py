"""Torch-Pruning, with each of its importance scores that suits a model which is not trained again."""

import copy
import itertools

import torch
import torch_pruning
from torch import nn
from transformers.pytorch_utils import Conv1D

IMPORTANCES = {
    "magnitude": torch_pruning.importance.GroupMagnitudeImportance,
    "Taylor": torch_pruning.importance.GroupTaylorImportance,
    "Hessian": torch_pruning.importance.GroupHessianImportance,
}


def _with_linear_layers(model):
    """It does not know GPT-2's Conv1D."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            model.set_submodule(name, linear := nn.Linear(*module.weight.shape))
            linear.weight.data, linear.bias = module.weight.data.T.contiguous(), module.bias
    return model


def pruned_models(original, names, keep, batches, loss):
    """Each score, with a budget for each layer and for the whole. `names` are the layers whose outputs it may cut."""
    model, example = _with_linear_layers(original), batches[0]
    hessian = IMPORTANCES["Hessian"]()
    sums = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}
    for number, batch in enumerate(batches):
        model.zero_grad()
        loss(model, batch, number).backward()
        hessian.accumulate_grad(model)
        for parameter, total in sums.items():
            total += 0 if parameter.grad is None else parameter.grad
    for score, is_global in itertools.product(IMPORTANCES, (False, True)):
        model.zero_grad()
        small, importance = copy.deepcopy(model), IMPORTANCES[score]()
        for old, new in zip(model.parameters(), small.parameters(), strict=True):
            new.grad = sums[old].clone()
            if score == "Hessian" and old in hessian._accu_grad:
                importance._accu_grad[new] = hessian._accu_grad[old].clone()
                importance._counter[new] = hessian._counter[old]
        roots = [small.get_submodule(name) for name in names]
        pruner = torch_pruning.pruner.BasePruner(
            small,
            example,
            importance,
            global_pruning=is_global,
            pruning_ratio=1 - keep,
            output_transform=lambda result: result.logits,
            ignored_layers=[
                each for each in small.modules() if isinstance(each, nn.Linear | nn.Conv2d) and each not in roots
            ],
        )
        pruner.step()
        yield f"{score}, {'global' if is_global else 'per layer'}", small
