"""What the three optimizers share: set-up, checks, cohorts, and the order of a step."""

import abc
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, ParamsT

from fxcompress.errors import PlanError, SkippedStepWarning
from fxcompress.optim import arithmetic, checkpoints
from fxcompress.optim.cohort import Cohort, Member, check_gradient, check_parameter, new_state
from fxcompress.optim.link import Link
from fxcompress.optim.options import Options
from fxcompress.optim.step import MASK, Step
from fxcompress.optim.workers import Workers

LARGEST_NORM = 1e15
"""A larger gradient counts as not finite, because sums of squares would soon overflow."""


class CompressedOptimizer(Optimizer, abc.ABC):
    _options: ClassVar[type[Options]]
    _shares_one_scale: ClassVar[bool] = False

    # A copy starts from these too.
    _link: Link | None = None
    _is_detached = False
    _known_cohorts: list[Cohort] | None = None
    _consolidated: Sequence[checkpoints.Parts] = ()
    skipped_steps = 0
    """Because a gradient was not finite."""

    def __init__(self, params: ParamsT, lr: float | None = None, **options: Any) -> None:
        super().__init__(params, self._checked(options if lr is None else {"lr": lr, **options}))

    def _checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._options(**options).model_dump()
        except PlanError as error:
            raise PlanError(f"{type(self).__name__}:{str(error).partition(':')[2]}") from None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        group |= self._checked({key: value for key, value in group.items() if key in self._options.model_fields})
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError("A parameter group lists a parameter twice.")
        for parameter in group["params"] if group.get(MASK) is not None else ():
            try:
                group[MASK].expand_as(parameter)
            except RuntimeError as error:
                raise ValueError(f"{MASK} must fit every parameter of its group. {error}") from None
        self.param_groups.append(group)

    def attach(self, model: nn.Module) -> Self:
        """Take over the averaging of gradients from a `DistributedDataParallel` module. Every rank must call it.

        In a single process it also takes a plain module, so that one script serves for any number of them.
        """
        module = getattr(model, "_orig_mod", model)
        if isinstance(module, DistributedDataParallel):
            self._use(Link.of(module))
        elif _is_distributed():
            raise TypeError(f"attach takes the DistributedDataParallel module, not a {type(module).__name__}.")
        return self

    def detach(self) -> Self:
        """Exchange nothing, as in a single process. A module that was attached averages its gradients again."""
        self._use(None)
        self._is_detached = True
        return self

    def _use(self, link: Link | None) -> None:
        if link and link is self._link:
            link.add(self)
            return
        if self._link:
            self.synchronize()
            self._link.optimizers.discard(self)
        if not self._awaits_model:
            for cohort in self._cohorts():
                self._dissolve(cohort)
        elif link is None and any("exchange" in each for each in self.state.values()):
            raise RuntimeError("The state that was loaded is for several ranks. Call detach() before loading it.")
        if link:
            link.add(self)
        self._link, self._is_detached, self._known_cohorts = link, False, None
        self._await_forward()

    def synchronize(self) -> None:
        """Give all ranks the same weights. Only those of `ZeroOneAdam` ever differ."""

    @property
    def _awaits_model(self) -> bool:
        return not self._link and not self._is_detached and _is_distributed()

    @property
    def _workers(self) -> Workers:
        if self._awaits_model:
            raise RuntimeError(
                f"There are {dist.get_world_size()} ranks, but this {type(self).__name__} has no model. Call "
                "optimizer.attach(ddp_model) on every rank, or optimizer.detach() if it is not data-parallel."
            )
        return self._link.workers if self._link else Workers(None)

    def _members(self) -> Iterator[Member]:
        """The state of a parameter that has had no gradient is empty."""
        for number, group in enumerate(self.param_groups):
            for at, parameter in enumerate(group["params"]):
                name = group["param_names"][at] if "param_names" in group else f"parameter {at} of group {number}"
                yield Member(parameter, group, self.state.get(parameter, {}), name)

    def _cohorts(self) -> list[Cohort]:
        if self._known_cohorts is None:
            members: dict[int, list[Member]] = {}
            for member in (each for each in self._members() if each.state):
                members.setdefault(member.state["cohort"], []).append(member)
            self._known_cohorts = [Cohort(each, self._workers, self._shares_one_scale) for each in members.values()]
        return self._known_cohorts

    def _enrol(self, newcomers: Sequence[Member]) -> None:
        first = 1 + max((each["cohort"] for each in self.state.values() if each), default=-1)
        kinds: dict[tuple[Any, ...], int] = {}
        for member in newcomers:
            check_parameter(member)
        for parameter, group, *_ in newcomers:
            kind = parameter.device, parameter.dtype, *(group[name] for name in self._options.SCHEDULE)
            self.state[parameter] = new_state(parameter, first + kinds.setdefault(kind, len(kinds)))
        self._known_cohorts = None

    def _dissolve(self, cohort: Cohort) -> None:
        """Before its layout changes. The errors are lost."""
        Step(cohort).unpack_momenta()
        cohort.states[0].pop("exchange", None)
        self._known_cohorts = None

    def wants_local_gradients(self) -> bool:
        return not all(map(self._is_exact, self._cohorts()))

    def _restore_weights(self) -> None:
        checkpoints.restore_weights(self.state)

    def _await_forward(self) -> None:
        if self._link and any("weight" in each for each in self.state.values()):
            self._link.before_next_forward(self._restore_weights)

    @abc.abstractmethod
    def _last_warm_step(self, cohort: Cohort) -> int: ...

    def _is_exact(self, cohort: Cohort) -> bool:
        return cohort.options["non_freeze"] or cohort.next_step <= self._last_warm_step(cohort)

    def _exact_step(self, step: Step) -> None:
        step.run(arithmetic.exact_step)

    @abc.abstractmethod
    def _compressed_step(self, step: Step) -> None: ...

    @torch._disable_dynamo  # as torch's optimizers do. The public form would import the compiler with this package
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Every rank must call it. If a gradient is not finite on any rank, all leave everything as it is."""
        with torch.enable_grad():
            loss = closure() if closure else None
        workers, self._consolidated = self._workers, ()
        self._restore_weights()
        present = [each for each in self._members() if each.parameter.grad is not None and each.parameter.numel()]
        for member in present:
            check_gradient(member)
            if self._link and workers.count > 1:
                self._link.check_arrival(member.parameter, member.name)
        if newcomers := [each for each in present if not each.state]:
            self._enrol(newcomers)
        steps = [step for step in map(Step, self._cohorts()) if step.chosen.any()]
        norm = self._agreed_norm(steps, workers)
        if not norm < LARGEST_NORM:
            self.skipped_steps += 1
            warnings.warn("A gradient was not finite, so the step was skipped.", SkippedStepWarning, stacklevel=6)
            return loss
        for step in steps:
            step.gradient_norm = norm
            self._advance(step)
        return loss

    def _agreed_norm(self, steps: Sequence[Step], workers: Workers) -> float:
        """The root of the ranks' mean squared gradient norm. Ranks that are out of step would exchange nonsense."""
        device = self.param_groups[0]["params"][0].device if self.param_groups[0]["params"] else None
        doings = [(step.number, self._is_exact(step.cohort), step.chosen.tobytes()) for step in steps]
        own = torch.tensor([0, zlib.crc32(repr(doings).encode())], dtype=torch.float64, device=device)
        for step in steps:
            own[0] += step.gradient_squares().to(own.device)
        squares, signatures = (workers.gathered(own) if workers.count > 1 else own[None]).T.tolist()
        if len(set(signatures)) > 1:
            raise RuntimeError(
                "The ranks differ in their step count, their options, or which parameters have gradients. "
                "Every rank must make the same optimizer, and load the same checkpoint."
            )
        return float((sum(squares) / len(squares)) ** 0.5)

    def _advance(self, step: Step) -> None:
        cohort, is_exact = step.cohort, self._is_exact(step.cohort)
        if self._link and self._link.take(cohort.parameters, is_exact):
            step.bind_gradients()
        if is_exact:
            step.unpack_momenta()
        if cohort.parameters[0].dtype != torch.float32:
            step.provide("remainder")
        step.count(updates_variance=is_exact)
        step.set_options()
        if is_exact:
            self._exact_step(step)
        else:
            step.hold_variance()
            self._compressed_step(step)
        torch.autograd.graph.increment_version(cohort.parameters)
        if step.number == self._last_warm_step(cohort) and not cohort.options["non_freeze"]:
            self._end_warm_up(step)

    def _end_warm_up(self, step: Step) -> None:
        """A tensor whose gradients were all zero would stay still for good, so it starts a warm-up of its own."""
        totals = step.variance_sums()
        self._dissolve(step.cohort)
        for parameter, total in zip(step.cohort.parameters, totals, strict=True):
            if total == 0:
                del self.state[parameter]

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Until the next step, `state_dict()` on rank `to` of the group holds every rank's part. All must call it."""
        self._restore_weights()
        self._consolidated = self._workers.collected(checkpoints.own_parts(self._members(), on_the_cpu=True), to)

    def state_dict(self) -> dict[str, Any]:
        """It holds this rank's errors. Save it on every rank, or call `consolidate_state_dict` first."""
        self._restore_weights()
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.pop(MASK, None)
        if saved["state"]:
            parts = dict(enumerate(self._consolidated)) or {self._workers.rank: checkpoints.own_parts(self._members())}
            saved["state"] = checkpoints.saved_states(type(self).__name__, self._members(), self._cohorts(), parts)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any], exact: bool = True) -> None:
        """With `exact=False` the errors start at zero, so any rank's state serves, for any number of ranks."""
        members, masks = list(self._members()), [each.get(MASK) for each in self.param_groups]
        # A trainer may load before it lets one attach.
        workers = Workers(dist.group.WORLD) if self._awaits_model else self._workers
        states = checkpoints.loaded_states(type(self).__name__, members, state_dict, exact, workers)
        groups = [self.defaults | each for each in state_dict["param_groups"]]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(states)
        for group, mask in zip(self.param_groups, masks, strict=True):
            group |= {} if mask is None else {MASK: mask}
        self._await_forward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._known_cohorts, self._consolidated = None, ()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
