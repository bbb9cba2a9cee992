"""Turn a `compression_training` section into steps. Its regular expressions need the model's module names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxcompress.deepspeed.config import Compression, LayerGroup, LayerReduction, SparseSettings, Technique
from fxcompress.errors import PlanError, suggestion
from fxcompress.selection import anchored, is_within
from fxcompress.steps import KeepLayers, Prune, Quantize, Step

_LINEAR, _CONVOLUTION, _EMBEDDING = "linear", "convolution", "embedding"
_UNITS = {"row_pruning": "neurons", "head_pruning": "heads", "channel_pruning": "channels"}


class _Layer(NamedTuple):
    pattern: str
    name: str
    """In DeepSpeed's student, whose blocks are numbered anew."""
    kind: str


def _kind_of(module: nn.Module) -> str | None:
    weight = module._parameters.get("weight")
    if not isinstance(weight, Tensor) or weight.ndim < 2 or isinstance(module, nn.LayerNorm):
        return None
    return _EMBEDDING if isinstance(module, nn.Embedding) else _LINEAR if weight.ndim == 2 else _CONVOLUTION


def _blocks(model: nn.Module, reduction: LayerReduction) -> list[str]:
    prefix, modules = reduction.module_name_prefix, dict(model.named_modules(remove_duplicate=False))
    for name in (name for name in (prefix, *reduction.other_module_name) if name not in modules):
        raise PlanError(f"layer_reduction: the model has no module {name!r}.{suggestion(name, modules)}")
    blocks = [f"{prefix}.{name}" for name in modules[prefix]._modules]
    if max(reduction.teacher_layer) >= len(blocks):
        raise PlanError(
            f"layer_reduction: {prefix} has {len(blocks)} layers, too few for teacher_layer. "
            "Pass the teacher: the student is made from it."
        )
    return blocks


def _layers(model: nn.Module, reduction: LayerReduction | None) -> Iterator[_Layer]:
    blocks = _blocks(model, reduction) if reduction else []
    renamed = {blocks[old]: blocks[new] for new, old in enumerate(reduction.teacher_layer if reduction else ())}
    for name, module in model.named_modules(remove_duplicate=False):
        block = next((block for block in blocks if is_within(name, block)), None)
        if (kind := _kind_of(module)) and (block is None or block in renamed):
            own = name if block is None else renamed[block] + name.removeprefix(block)
            yield _Layer(anchored(f"{name}.weight".lstrip(".")), own, kind)


def _patterns(layers: Iterable[_Layer]) -> tuple[str, ...]:
    return tuple(layer.pattern for layer in layers)


class Translation:
    def __init__(self, config: Compression, model: nn.Module) -> None:
        self._config, self._layers = config, list(_layers(model, config.layer_reduction))
        self._modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
        self.notes = list(config.unknown_keys("compression_training"))
        """For the report: where the steps do not do just what the config says."""
        self.steps: list[Step] = [*self._reduction(), *self._sparse(), *self._structured(), *self._quantization()]

    def _matching(self, title: str, expressions: Sequence[re.Pattern[str]], *kinds: str) -> list[_Layer]:
        layers = [layer for layer in self._layers if layer.kind in kinds]
        for each in expressions:
            if not any(each.search(layer.name) for layer in layers):
                self.notes.append(f"{title}: {each.pattern!r} matches no {' or '.join(kinds)} layer.")
        return [layer for layer in layers if any(each.search(layer.name) for each in expressions)]

    def _groups(self, title: str, *kinds: str) -> list[tuple[Any, LayerGroup[Any], list[_Layer]]]:
        """Each with the technique's shared parameters, and its layers."""
        technique: Technique[Any, Any] | None = getattr(self._config, title)
        if technique is None:
            return []
        found, owners = list[tuple[Any, LayerGroup[Any], list[_Layer]]](), dict[_Layer, str]()
        for name, group in technique.different_groups.items():
            layers = self._matching(f"{title}.{name}", group.modules, *kinds)
            for layer in layers:
                if owners.setdefault(layer, name) != name:
                    raise PlanError(f"{title}: the groups {owners[layer]!r} and {name!r} both match {layer.name!r}.")
            found += [(technique.shared_parameters, group, layers)] if layers else []
        if not found:
            example = "".join([f" One is named {each.name!r}." for each in self._layers if each.kind in kinds][-1:])
            raise PlanError(f"{title} is enabled, but its groups match no {' or '.join(kinds)} layer.{example}")
        return found

    def _reduction(self) -> Iterator[Step]:
        if reduction := self._config.layer_reduction:
            yield KeepLayers(layers=reduction.teacher_layer, include=(anchored(reduction.module_name_prefix),))

    def _sparse(self) -> Iterator[Step]:
        technique = self._config.sparse_pruning
        if technique and technique.shared_parameters.method == "snip_momentum":
            yield self._gradual(technique.shared_parameters)
            return
        for shared, group, layers in self._groups("sparse_pruning", _LINEAR, _CONVOLUTION):
            settings = {"method": shared.method, "start": shared.schedule_offset, "include": _patterns(layers)}
            yield Prune(unit="weights", keep=group.params.dense_ratio, **settings)

    def _gradual(self, shared: SparseSettings) -> Prune:
        first, second = map(int, re.split("[x:]", shared.block_pattern))
        shape: dict[str, Any] = {"unit": "weights", "keep": shared.dense_ratio, "budget": "global"}
        if "x" in shared.block_pattern and (first, second) != (1, 1):
            shape |= {"unit": "blocks", "block": (first, second)}
        elif ":" in shared.block_pattern and shared.dense_ratio * second <= second - first + 1e-9:
            shape = {"unit": f"{second - first}:{second}"}
        elif ":" in shared.block_pattern:
            self.notes.append(f"sparse_pruning keeps too much to reach {shared.block_pattern}, so single weights go.")
        excluded = self._matching("sparse_pruning.excluded_modules", shared.excluded_modules, _LINEAR, _CONVOLUTION)
        times: dict[str, Any] = {
            "start": shared.schedule_offset,
            "end": shared.schedule_offset_end,
            "stride": shared.schedule_offset_stride,
        }
        return Prune(**shape, **times, method="snip_momentum", exclude=_patterns(excluded))

    def _structured(self) -> Iterator[Step]:
        for title, unit in _UNITS.items():
            kind = _CONVOLUTION if unit == "channels" else _LINEAR
            for shared, group, layers in self._groups(title, kind):
                settings = {"method": shared.method, "start": shared.schedule_offset, "include": _patterns(layers)}
                related = self._related(title, [each for listed in group.related_modules or () for each in listed])
                yield Prune(unit=unit, keep=group.params.dense_ratio, multiple=1, related=related, **settings)

    def _related(self, title: str, expressions: Sequence[re.Pattern[str]]) -> tuple[str, ...]:
        """A norm may be listed too. It has no matrix, and follows its layer anyway."""
        for each in (each for each in expressions if not any(map(each.search, self._modules))):
            raise PlanError(f"{title}: the related module {each.pattern!r} matches nothing.")
        return _patterns(layer for layer in self._layers if any(each.search(layer.name) for each in expressions))

    def _weights(self) -> Iterator[tuple[_Layer, dict[str, Any]]]:
        for shared, group, layers in self._groups("weight_quantization", _LINEAR, _CONVOLUTION, _EMBEDDING):
            bits, blend, is_symmetric = (
                group.params,
                shared.fp16_mixed_quantize,
                shared.quantization_type == "symmetric",
            )
            kind = {1: "binary", 2: "ternary"}.get(bits.target_bits, "int")
            settings = {"type": kind, "bits": bits.target_bits, "symmetric": is_symmetric}
            falling = {"start_bits": bits.start_bits} if bits.start_bits > bits.target_bits else {}
            falling |= {"period": bits.quantization_period} if falling else {}
            falling |= {"blend": blend.quantize_change_ratio} if blend.enabled else {}
            falling |= {"rounding": shared.rounding} if shared.rounding != "nearest" else {}
            if falling and shared.quantize_weight_in_forward:
                self.notes.append(
                    "With quantize_weight_in_forward, weights have target_bits from the start and are rounded to the "
                    "nearest: start_bits, quantization_period, rounding and fp16_mixed_quantize have no effect."
                )
            settings |= {"start": shared.schedule_offset} | ({} if shared.quantize_weight_in_forward else falling)
            for layer in layers:
                is_by_row = layer.kind == _EMBEDDING and shared.quantize_weight_in_forward
                yield layer, settings | {"groups": None if is_by_row else shared.quantize_groups}

    def _activations(self) -> Iterator[tuple[_Layer, dict[str, Any]]]:
        for shared, group, layers in self._groups("activation_quantization", _LINEAR, _CONVOLUTION):
            is_symmetric = shared.quantization_type == "symmetric"
            if not is_symmetric:
                self.notes.append("Asymmetric activations have no kernel. They are symmetric, with 8 bits.")
            settings = {"activations": f"int{group.params.bits if is_symmetric else 8}"}
            settings |= {"ranges": shared.range_calibration, "activation_start": shared.schedule_offset}
            yield from ((layer, settings) for layer in layers)

    def _quantization(self) -> Iterator[Step]:
        weights, activations = dict(self._weights()), dict(self._activations())
        if count := len(activations.keys() - weights.keys()):
            self.notes.append(f"Rounded activations need integer weights, so {count} more layers have 8 bits.")
        alike = defaultdict(list)
        for layer in (layer for layer in self._layers if layer in weights or layer in activations):
            own = activations.get(layer, {"activations": "float"})
            alike[*(weights.get(layer, {"start": own.get("activation_start")}) | own).items()].append(layer)
        for settings, layers in alike.items():
            yield Quantize(**dict(settings), method="deepspeed", convolutions="always", include=_patterns(layers))
