"""Optimizer state as it is saved: what all ranks have in common, and under "ranks" what is each one's own."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxcompress.errors import LoadError
from fxcompress.optim.cohort import Cohort, Member, State, zeros_for
from fxcompress.optim.step import ARRAYS, Step
from fxcompress.optim.workers import Workers

VERSION = 1

Parts = dict[int, State]
"""One rank's own, by the parameters' numbers."""

_DRIFTING = ("exp_avg", "remainder")
"""These differ between ranks that take steps alone."""
_ABOUT = ("optimizer", "version", "workers", "strides", "is_packed", "ranks")


def _own_keys(state: State) -> list[str]:
    return [key for key in ("exchange", *_DRIFTING * ("anchor" in state)) if key in state]


def own_parts(members: Iterable[Member], on_the_cpu: bool = False) -> Parts:
    """The model's checkpoint holds one rank's weights, so those that have drifted apart are here too."""
    parts = {}
    for number, (parameter, _, state, _) in enumerate(members):
        weights = {"weight": parameter.detach()} if state.get("lr_sum") else {}
        if part := {key: copy.copy(state[key]) if key == "exchange" else state[key] for key in _own_keys(state)}:
            parts[number] = part | weights
    return tree_map_only(Tensor, Tensor.cpu, parts) if on_the_cpu else parts


def restore_weights(states: Mapping[Tensor, State]) -> None:
    """It waits for the first use, because the model's own checkpoint may be loaded after the optimizer's."""
    for parameter, state in states.items():
        if "weight" in state:
            parameter.detach().copy_(state.pop("weight"))


def saved_states(
    optimizer: str, members: Iterable[Member], cohorts: Sequence[Cohort], parts: Mapping[int, Parts]
) -> dict[int, State]:
    momenta: dict[Tensor, Tensor | None] = {}
    for cohort in cohorts:
        momenta |= zip(cohort.parameters, Step(cohort).unpacked_momenta(), strict=True)
    saved = {}
    for number, (parameter, _, state, _) in enumerate(members):
        if state:
            own = _own_keys(state)
            saved[number] = {key: value for key, value in state.items() if key not in own} | {
                "optimizer": optimizer,
                "version": VERSION,
                "workers": cohorts[0].workers.count,
                "strides": list(parameter.stride()),
                **({} if momenta[parameter] is None else {"exp_avg": momenta[parameter], "is_packed": True}),
                **({"ranks": {rank: each[number] for rank, each in parts.items()}} if own else {}),
            }
    return saved


def _own_part(saved: State, workers: Workers) -> State:
    advice = "To go on with the errors at zero, call load_state_dict(state, exact=False)."
    if saved["workers"] != workers.count:
        raise LoadError(f"The state was saved by {saved['workers']} ranks, and there are {workers.count}. {advice}")
    if workers.rank not in saved["ranks"]:
        raise LoadError(
            f"The state lacks the errors of rank {workers.rank}, so the run would not resume exactly. Save it on every "
            f"rank, or call optimizer.consolidate_state_dict() on all before one saves. {advice}"
        )
    return dict(saved["ranks"][workers.rank])


def _loaded_state(member: Member, saved: State, exact: bool, workers: Workers) -> State:
    parameter, state = member.parameter, {key: value for key, value in saved.items() if key not in _ABOUT}
    if "ranks" in saved and exact:
        state |= _own_part(saved, workers)
    elif "ranks" in saved:
        state |= {key: value for key, value in next(iter(saved["ranks"].values())).items() if key != "exchange"}
    for name in state.keys() & {*ARRAYS, "weight"}:
        if state[name].shape != parameter.shape:
            shapes = f"{list(state[name].shape)}, but the parameter has {list(parameter.shape)}"
            raise LoadError(f"The saved state of {member.name} has the shape {shapes}.")
        state[name] = zeros_for(parameter).copy_(state[name])
    if exact and saved.get("is_packed"):
        del state["exp_avg"]
    if "exchange" in state:
        state["exchange"] = {name: each.to(parameter.device, copy=True) for name, each in state["exchange"].items()}
    return state


def loaded_states(
    optimizer: str,
    members: Sequence[Member],
    state_dict: Mapping[str, Any],
    exact: bool,
    workers: Workers,
) -> dict[Tensor, State]:
    """Copies, in float32 whatever the parameters' type."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    if len(keys) != len(members):
        raise LoadError(f"The state is for {len(keys)} parameters, and the optimizer has {len(members)}.")
    pairs = [
        (member, saved) for member, key in zip(members, keys, strict=True) if (saved := state_dict["state"].get(key))
    ]
    has_errors = exact and any("ranks" in saved for _, saved in pairs)
    for member, saved in pairs:
        if saved.get("optimizer") != optimizer:
            raise LoadError(f"The state was saved by {saved.get('optimizer', 'another optimizer')}, not {optimizer}.")
        if saved["version"] > VERSION:
            raise LoadError(f"The state has version {saved['version']}, which needs a newer fxcompress.")
        shape = member.parameter.shape
        if has_errors and saved["exp_avg_sq"].shape == shape and not member.has_strides(saved["strides"]):
            raise LoadError(f"The memory format of {member.name} has changed. Restore it, or pass exact=False.")
    with torch.no_grad():
        return {member.parameter: _loaded_state(member, saved, exact, workers) for member, saved in pairs}
