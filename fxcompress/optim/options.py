"""The optimizers' options, with DeepSpeed's names and defaults. Each can be set for a parameter group."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fxcompress.settings import Settings

_Size = Annotated[float, Field(ge=0)]
_Positive = Annotated[float, Field(gt=0)]
_Decay = Annotated[float, Field(ge=0, lt=1)]
_Count = Annotated[int, Field(ge=1)]


class Options(Settings):
    model_config = ConfigDict(allow_inf_nan=False)

    SCHEDULE: ClassVar[tuple[str, ...]] = ("bucketing", "non_freeze")
    """Parameters go through the phases together only if these are equal."""

    lr: _Size = 1e-3
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    eps: _Size = 1e-8
    weight_decay: _Size = 0
    bias_correction: bool = True
    eps_inside_sqrt: bool = False
    amsgrad: Literal[False] = False
    max_grad_norm: _Size = 0
    bucketing: Literal["shared", "deepspeed"] = "shared"
    non_freeze: bool = False
    # The process group is the transport.
    comm_backend_name: Literal["nccl", "gloo", "mpi", "hccl", "compressed"] = Field("nccl", exclude=True)
    cuda_aware: bool = Field(False, exclude=True)


class AdamOptions(Options):
    SCHEDULE = (*Options.SCHEDULE, "freeze_step")

    freeze_step: Annotated[int, Field(ge=2)] = 100_000


class LambOptions(AdamOptions):
    min_coeff: _Size = 0.01
    max_coeff: _Positive = 10
    coeff_beta: _Decay = 0.9
    factor_min: _Size = 0.5
    factor_max: _Positive = 4
    factor_threshold: _Size = 0.1

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} is above {high}")
        return self


class ZeroOneOptions(Options):
    SCHEDULE = (*Options.SCHEDULE, "var_freeze_step", "var_update_scaler", "local_step_scaler", "local_step_clipper")

    var_freeze_step: _Count = 100_000
    var_update_scaler: _Count = 16
    local_step_scaler: _Count = 32678
    local_step_clipper: _Count = 16
