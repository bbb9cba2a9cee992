"""Run a rule of `sweeps` over runs of entries in many tensors, which a table of addresses leads to."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxcompress.kernels.cpu import sweep as cpu_sweep
from fxcompress.kernels.ops import cuda_module
from fxcompress.kernels.sweeps import TOTALS, Form, Rule, traced

_PIECE = {"cpu": 1 << 16, "cuda": 1 << 13}
"""The most entries that a kernel takes at a time. It is fixed, so that totals do not depend on the threads."""


class Operand(NamedTuple):
    form: Form
    addresses: np.ndarray
    """One for each row, or 0 where the row has no such operand."""
    owner: object
    """Keeps the memory alive."""
    is_partial: bool = False
    """Whether any address is 0."""


class Lines(NamedTuple):
    """Copies of bits and scales that `Entry.summed_signs` sums, and the bytes from one to the next."""

    copies: int = 1
    stride: int = 0


_ONE_LINE = Lines()


class Rows:
    """Runs of entries, in the order of the tensors that they belong to. Lengths include padding, and divide by 8."""

    def __init__(
        self, sizes: Sequence[int], members: np.ndarray, starts: np.ndarray, lengths: np.ndarray, device: torch.device
    ) -> None:
        self.sizes, self.members, self.starts, self.lengths, self.device = sizes, members, starts, lengths, device
        piece = _PIECE[device.type]
        counts = (lengths + piece - 1) // piece
        rows = np.repeat(np.arange(len(members)), counts)
        offsets = (np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)) * piece
        padded = np.minimum(lengths[rows] - offsets, piece)
        real = np.clip(np.array(sizes)[members[rows]] - starts[rows] - offsets, 0, padded)
        self._pieces = self.on_device(np.stack([rows, offsets, padded, real], axis=1))
        self._pieces_per_member = self.on_device(np.bincount(members[rows], minlength=len(sizes)))

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def arrays(self, tensors: Sequence[Tensor | None], dtype: torch.dtype = torch.float32) -> Operand:
        """A dense tensor or None for each member. Entries pair up in the order of memory."""
        bases = []
        for tensor, size in zip(tensors, self.sizes, strict=True):
            if tensor is not None and (tensor.numel() != size or tensor.dtype != dtype or tensor.device != self.device):
                found = f"{tensor.numel()} of {tensor.dtype} on {tensor.device}"
                raise ValueError(f"expected {size} entries of {dtype} on {self.device}, but found {found}")
            bases.append(0 if tensor is None else tensor.data_ptr())
        firsts = np.array(bases)[self.members]
        addresses = (firsts + self.starts * dtype.itemsize) * (firsts != 0)
        return Operand(Form("array", dtype), addresses, tensors, not all(bases))

    def numbers(self, values: Mapping[str, np.ndarray]) -> dict[str, Operand]:
        """Each has a value for each member."""
        table = self.on_device(np.array(list(values.values()), dtype=np.float32))
        firsts, stride, form = table.data_ptr() + 4 * self.members, 4 * len(self.sizes), Form("number")
        return {name: Operand(form, firsts + at * stride, table) for at, name in enumerate(values)}

    def sweep(
        self,
        rule: Rule,
        arguments: tuple[Hashable, ...],
        operands: Mapping[str, Operand],
        chosen: np.ndarray,
        lines: Lines = _ONE_LINE,
    ) -> list[Tensor]:
        """Run the rule on the chosen members. Each of its totals comes back as float64 [members]."""
        partial = [name for name, each in operands.items() if each.is_partial]
        kinds = np.where(chosen[self.members], 0, -1)
        for bit, name in enumerate(partial):
            kinds |= (operands[name].addresses == 0) << bit
        totals = None
        for kind in sorted(set(kinds.tolist()) - {-1}) or [0]:
            missing = [name for bit, name in enumerate(partial) if kind >> bit & 1]
            forms = tuple((name, each.form) for name, each in operands.items() if name not in missing)
            sweep = traced(rule, arguments, forms, lines.copies)
            if totals is None:
                totals = torch.empty(len(sweep.totals), len(self._pieces), dtype=torch.float32, device=self.device)
                for at, op in enumerate(sweep.totals):
                    totals[at].fill_(TOTALS[op])
            table = np.stack([kinds == kind, *(operands[name].addresses for name in sweep.names)], axis=1)
            backend = cpu_sweep if self.device.type == "cpu" else cuda_module("sweep")
            backend.run_sweep(sweep, self._pieces, self.on_device(table), totals, lines.stride)
        assert totals is not None
        return [folded(totals[at].double(), self._pieces_per_member, op) for at, op in enumerate(sweep.totals)]


def folded(values: Tensor, counts: Tensor, op: str = "sum") -> Tensor:
    """The total of each run of values. Unlike `index_add`, it is the same at each call on CUDA."""
    return torch.segment_reduce(values, "min" if op == "least" else op, lengths=counts, unsafe=True, initial=TOTALS[op])
