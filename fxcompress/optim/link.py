"""Tell `DistributedDataParallel` when to leave gradients as they are, and know which ones it left."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxcompress.optim.workers import Workers


class Compressor(Protocol):
    param_groups: list[dict[str, Any]]

    def wants_local_gradients(self) -> bool: ...


_links: "weakref.WeakKeyDictionary[DistributedDataParallel, Link]" = weakref.WeakKeyDictionary()


def _parameters_of(optimizer: Compressor) -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


class Link:
    """One for each module, because its communication hook can be neither replaced nor removed.

    A backward pass averages all gradients or none. Clipping by their joint norm scales local ones differently on each
    rank, so whatever needs an exact mean must then get it afterwards, in its optimizer's step.
    """

    def __init__(self, module: DistributedDataParallel) -> None:
        self._group, self.workers = module.process_group, Workers(module.process_group)
        self.optimizers: set[Compressor] = set()
        """Not weak: ranks would collect one at different times, and then disagree on what to send."""
        self._arrived: dict[Tensor, bool] = {}
        """Whether each gradient is local, from its backward pass until its step."""
        self._module = weakref.proxy(module)
        # A function, which a deep copy of the module passes over.
        module.register_comm_hook(None, lambda _, bucket: self._reduce(bucket))

    @staticmethod
    def of(module: DistributedDataParallel) -> "Link":
        if module not in _links:
            _watch_other_optimizers()
            _links[module] = Link(module)
        return _links[module]

    def add(self, optimizer: Compressor) -> None:
        """It takes the place of any that holds one of its parameters."""
        own = set(_parameters_of(optimizer))
        self.optimizers = {each for each in self.optimizers if own.isdisjoint(_parameters_of(each))} | {optimizer}

    def _reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        is_local = self.workers.count > 1 and any(each.wants_local_gradients() for each in self.optimizers)
        # Sparse gradients, which only another optimizer takes, are left to the process group.
        is_local = is_local and not bucket.buffer().is_sparse
        self._arrived.update(dict.fromkeys(bucket.parameters(), is_local))
        return self._share_overflow(bucket) if is_local else allreduce_hook(self._group, bucket)

    def _share_overflow(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """A non-finite bucket on one rank puts a NaN in each of its gradients on all ranks, as averaging would.

        So a gradient scaler, or a loop that skips bad batches, decides alike everywhere.
        """
        buffer, sizes = bucket.buffer(), [each.numel() for each in bucket.parameters() if each.numel()]

        def mark(shared: Future[list[Tensor]]) -> Tensor:
            starts = torch.tensor([0, *itertools.accumulate(sizes)][:-1], dtype=torch.int64, device="cpu")
            marks = shared.value()[0].to(buffer.dtype).expand(len(sizes))
            return buffer.index_add_(0, starts.to(buffer.device, non_blocking=True), marks)

        zero_or_nan = buffer.sum(0, keepdim=True, dtype=torch.float32).mul_(0)
        return dist.all_reduce(zero_or_nan, group=self._group, async_op=True).get_future().then(mark)

    def before_next_forward(self, action: Callable[[], None]) -> None:
        def once(*_: Any) -> None:
            handle.remove()
            action()

        handle = self._module.register_forward_pre_hook(once)

    def check_arrival(self, parameter: Tensor, name: str) -> None:
        if parameter not in self._arrived:
            raise RuntimeError(
                f"The gradient of {name} did not pass through the attached DistributedDataParallel in this step. "
                "Call that module, not the one inside it, run the last backward pass outside no_sync(), and give the "
                "optimizer only parameters that required gradients when the module was made."
            )

    def take(self, parameters: Iterable[Tensor], is_exact: bool) -> bool:
        """For a step. With `is_exact`, their gradients are the ranks' mean afterwards. Returns whether any changed."""
        local = [each.grad for each in parameters if self._arrived.pop(each, False) and each.grad is not None]
        if is_exact:
            with torch.no_grad():
                self.workers.average(local)
        return is_exact and bool(local)


def _average_for(optimizer: Any) -> None:
    for link in list(_links.values()):
        if optimizer not in link.optimizers:
            link.take(_parameters_of(optimizer), is_exact=True)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Other optimizers get the mean that they expect. `args` start with the optimizer."""
    _average_for(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not _links:
        return None

    def averaging() -> Any:
        loss = closure()
        _average_for(optimizer)
        return loss

    return ((args[0], averaging, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": averaging})


@functools.cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
