"""One step of one cohort: its operands, and the passes that run on them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxcompress.kernels.formulas import Symbol
from fxcompress.kernels.sweeps import Entry, Rule, if_positive
from fxcompress.optim import arithmetic
from fxcompress.optim.arithmetic import LIMIT, Values
from fxcompress.optim.cohort import Cohort, Member, State, zeros_for

Receiver = Callable[[Entry, Symbol], None]

MASK = "exp_avg_mask"
ARRAYS = ("exp_avg", "exp_avg_sq", "remainder", "relative_variance", "anchor")
"""The states' tensors that have their parameter's shape."""


def _gradient_squares(at: Entry) -> None:
    at.total("sum", at.gradient * at.gradient)


def _write_gain(at: Entry) -> None:
    gain = at.store("gain", if_positive(at.exp_avg_sq, 1 / arithmetic.deviation(at, at.exp_avg_sq), 0))
    at.total("least", if_positive(at.is_real, gain, 1))


def _variance_sum(at: Entry) -> None:
    at.total("sum", at.exp_avg_sq)


def _write_momentum(at: Entry) -> None:
    at.store("unpacked", arithmetic.plain(at, arithmetic.momentum(at)))


def _alone(at: Entry, values: Values, receiver: Receiver) -> None:
    receiver(at, values(at))


def _sent(at: Entry, values: Values, echoes: bool) -> Symbol:
    value = arithmetic.encoded(at, values(at))
    return if_positive(at.is_real, value, at.signs("previous")) if echoes else value


def _received(at: Entry, receiver: Receiver) -> None:
    receiver(at, arithmetic.decoded(at, "result"))


def _in_order(member: Member, strides: tuple[int, ...], tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Kernels pair entries by their place in memory."""
    parameter = member.parameter
    wanted = parameter.shape, strides, dtype, parameter.device
    if tensor is None or (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == wanted:
        return tensor
    return torch.empty_strided(parameter.shape, strides, dtype=dtype, device=parameter.device).copy_(tensor)


class Step:
    def __init__(self, cohort: Cohort) -> None:
        self.cohort, self.number, self._rows = cohort, cohort.next_step, cohort.exchange.rows
        self.chosen = np.array([each.grad is not None for each in cohort.parameters])
        """The members that passes run on. As in torch, those without a gradient are left alone."""
        self.gradient_norm = 0.0
        self.everyone = np.ones_like(self.chosen)
        groups = {id(each.group): each.group for each in cohort.members}
        self._groups, places = list(groups.values()), {key: at for at, key in enumerate(groups)}
        self._group_of = np.array([places[id(each.group)] for each in cohort.members])

        for member, strides in zip(cohort.members, cohort.strides, strict=True):
            parameter, kept = member.parameter, member.state["exp_avg_sq"]
            if parameter.shape != kept.shape or parameter.device != kept.device or not member.has_strides(strides):
                raise ValueError(f"The shape, device or memory format of {member.name} changed after its first step.")
        self._operands = {"weight": self._rows.arrays(cohort.parameters, cohort.parameters[0].dtype)}
        self.bind_gradients()
        for name in ARRAYS:
            self.bind(name, [each.get(name) for each in cohort.states])
        if "exchange" in cohort.states[0]:
            self._operands |= cohort.exchange.result("previous", cohort.states[0]["exchange"])

    def _bind_foreign(self, name: str, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> None:
        triples = zip(self.cohort.members, self.cohort.strides, tensors, strict=True)
        self.bind(name, [_in_order(*each, dtype) for each in triples], dtype)

    def bind_gradients(self) -> None:
        parameters = self.cohort.parameters
        self._bind_foreign("gradient", [each.grad for each in parameters], parameters[0].dtype)

    def bind(self, name: str, tensors: Sequence[Tensor | None], dtype: torch.dtype = torch.float32) -> None:
        self._operands.pop(name, None)
        if any(each is not None for each in tensors):
            self._operands[name] = self._rows.arrays(tensors, dtype)

    def set(self, **numbers: np.ndarray) -> None:
        self._operands |= self._rows.numbers(numbers)

    def option(self, name: str) -> np.ndarray:
        """For each member, as its group has it now."""
        values = [[*map(float, each[name])] if name == "betas" else float(each[name]) for each in self._groups]
        return np.array(values)[self._group_of]

    def recall(self, name: str, default: float = 0) -> np.ndarray:
        return np.array([each.get(name, default) for each in self.cohort.states], dtype=np.float64)

    def remember(self, name: str, values: np.ndarray) -> None:
        for state, value in self._chosen_with(values.tolist()):
            state[name] = value

    def _chosen_with(self, values: Sequence[Any]) -> Iterator[tuple[State, Any]]:
        return (each[:2] for each in zip(self.cohort.states, values, self.chosen.tolist(), strict=True) if each[2])

    def provide(self, name: str) -> None:
        """Make sure that the chosen members have this array."""
        for state, parameter in self._chosen_with(self.cohort.parameters):
            if name not in state:
                state[name] = zeros_for(parameter)
        self.bind(name, [each.get(name) for each in self.cohort.states])

    def discard(self, name: str) -> None:
        for state, _ in self._chosen_with(self.cohort.parameters):
            state.pop(name, None)
        self.bind(name, [each.get(name) for each in self.cohort.states])

    def run(self, rule: Rule, *arguments: Hashable, on: np.ndarray | None = None) -> list[Tensor]:
        return self._rows.sweep(rule, arguments, self._operands, self.chosen if on is None else on)

    def gradient_squares(self) -> Tensor:
        return self.run(_gradient_squares)[0].sum()

    def count(self, updates_variance: bool) -> None:
        for state in self.cohort.states:
            state["cohort_step"] = self.number
        for state, _ in self._chosen_with(self.cohort.parameters):
            state["step"] += 1
            if updates_variance:
                state["variance_step"] += 1

    def set_options(self) -> None:
        largest_norm = self.option("max_grad_norm")
        betas, eps, is_inside = self.option("betas").T, self.option("eps"), self.option("eps_inside_sqrt")
        counts = np.stack([self.recall("step"), self.recall("variance_step")])
        seen = 1 - betas ** counts.clip(min=1)
        self.corrections = np.where(self.option("bias_correction"), 1 / seen, 1)
        self._gain_source = np.stack([counts[1], self.corrections[1], eps, is_inside]).tobytes()
        self.set(
            lr=self.option("lr"),
            beta1=betas[0],
            beta2=betas[1],
            rest1=1 - betas[0],
            rest2=1 - betas[1],
            momentum_correction=self.corrections[0],
            variance_correction=self.corrections[1],
            inner_eps=eps * is_inside,
            outer_eps=eps * (1 - is_inside),
            limit=LIMIT / np.sqrt(seen[1] * self.corrections[1]),
            gradient_factor=np.where(largest_norm > 0, np.minimum(largest_norm / (self.gradient_norm + 1e-6), 1), 1),
            result_factor=self.recall("result_factor", 1),
            **{"equaliser": self.recall("equaliser", 1)} if self.cohort.is_deepspeeds else {},
            **{"weight_decay": decay} if (decay := self.option("weight_decay")).any() else {},
        )

    def variance_sums(self) -> np.ndarray:
        return on_the_host(self.run(_variance_sum, on=self.everyone))[0]

    def hold_variance(self) -> None:
        """Prepare for rules in units of d. Most gains have no zero, and some passes then need not read them."""
        cohort, gains = self.cohort, self.cohort.gains
        if not gains.arrays:
            gains.arrays = [zeros_for(each, gains.dtype) for each in cohort.parameters]
        self.bind("gain", gains.arrays, gains.dtype)
        if gains.source != self._gain_source:
            gains.has_zeros = (self.run(_write_gain, on=self.everyone)[0] == 0).tolist()
            gains.source = self._gain_source
        sparse = [each if has_zeros else None for each, has_zeros in zip(gains.arrays, gains.has_zeros, strict=True)]
        self.bind("sparse_gain", sparse, gains.dtype)
        self._bind_foreign("mask", [each.group.get(MASK) for each in self.cohort.members], torch.float32)

    def unpacked_momenta(self) -> list[Tensor | None]:
        """m of each member that has it only as signs."""
        cohort = self.cohort
        momenta = [None if "exp_avg" in each.state else zeros_for(each.parameter) for each in cohort.members]
        if (is_packed := np.array([each is not None for each in momenta])).any():
            self.set_options()
            self.hold_variance()
            self.bind("unpacked", momenta)
            self.run(_write_momentum, on=is_packed)
        return momenta

    def unpack_momenta(self) -> None:
        if any("exp_avg" not in each for each in self.cohort.states):
            for state, momentum in zip(self.cohort.states, self.unpacked_momenta(), strict=True):
                state.setdefault("exp_avg", momentum)
            self.bind("exp_avg", [each["exp_avg"] for each in self.cohort.states])

    def pack_momenta(self) -> None:
        """After `reduce`, where m is a multiple of the result."""
        if self.cohort.workers.count > 1:
            self.discard("exp_avg")

    def reduce(self, values: Values, receiver: Receiver, echoes: bool = False) -> list[Tensor]:
        """Hand the ranks' compressed mean of the values, in units of d, to the receiver. Returns that one's totals.

        With `echoes`, padding sends what it last received, and not zero.
        """
        if self.cohort.workers.count == 1:
            return self.run(_alone, values, receiver)
        exchange, first = self.cohort.exchange, self.cohort.states[0]
        if "exchange" not in first:
            first["exchange"] = exchange.new_buffers()
            self._operands |= exchange.result("previous", first["exchange"])
        exchange.all_reduce(first["exchange"], _sent, (values, echoes), self._operands, self.chosen)
        self._operands |= exchange.result("result", first["exchange"])
        totals = self.run(_received, receiver)
        self._operands |= exchange.result("previous", first["exchange"])
        return totals


def on_the_host(totals: Sequence[Tensor]) -> np.ndarray:
    return torch.stack(list(totals)).cpu().numpy()
