"""The original model, as graphs that also give its inner values. It shares the model's memory."""

import torch
from torch import nn

from fxcompress.graph.calls import Call
from fxcompress.plan import Plan
from fxcompress.training.graphs import Context, Graphs, TrainingGraph
from fxcompress.training.marks import Marker
from fxcompress.training.planning import Planner
from fxcompress.training.schedules import END


class Teacher:
    def __init__(self, model: nn.Module, call: Call, marker: Marker, device: torch.device) -> None:
        planner = Planner(model, Plan(), (), None)
        planner.decide(call, None)
        self._graphs, self._constants = Graphs(planner, (), marker), planner.source.constants
        self._modes = (False,) * len([*model.modules()])
        self.context = Context(lambda key: self._constants.value(key, device), (), END, device)

    def graph_for(self, call: Call) -> TrainingGraph:
        return self._graphs.find(call, self._modes)

    def move_to_its_device(self) -> None:
        """Otherwise a weight that is elsewhere is sent there for each use."""
        self._constants.on_the_gpu |= {key: self.context.tensor(key) for key in self._constants.tensors}
