"""PyTorch's autograd and optimizers, on a module from a factory or a TorchScript file."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from netconv.base.errors import NetconvError, gist
from netconv.base.training_options import TrainingOptions
from netconv.formats.pytorch.calls import call_module, output_tensors
from netconv.ir.types import Array
from netconv.peers.pytorch import TorchModel, load_module

Inputs = Mapping[str, Array]  # the model's in order, and then the labels
_MOVES = (  # how autograd's nodes for moving values begin
    *("Alias", "Clone", "Expand", "Flip", "Index", "Permute", "Reshape", "Select", "Slice", "Split", "Squeeze"),
    *("TBackward", "ToCopy", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View"),
)


class Autograd:
    def __init__(self, model: TorchModel, options: TrainingOptions) -> None:
        self._module = load_module(model)
        self._spec = model.spec
        self._call = model.call
        self._options = options

    @property
    def weights(self) -> dict[str, Array]:
        return {name: tensor.detach().numpy() for name, tensor in self._module.named_parameters(remove_duplicate=False)}

    @property
    def frozen(self) -> list[str]:
        """The parameters without `requires_grad`."""
        parameters = self._module.named_parameters(remove_duplicate=False)
        return [name for name, tensor in parameters if not tensor.requires_grad]

    def gradients(
        self, inputs: Inputs, trained: Collection[str], fixed: Collection[str], *, exact: bool
    ) -> tuple[float, dict[str, Array]]:
        """Returns the loss and the gradients, with dropout off.

        A BatchNorm uses its running statistics if it is not trained, or if they are fixed.
        """
        module = copy.deepcopy(self._module).eval()
        module = module.double() if exact else module
        for path, part in module.named_modules():
            if getattr(part, "running_mean", None) is not None:
                weight, mean = (f"{path}.{name}".lstrip(".") for name in ("weight", "running_mean"))
                part.training = (part.weight is None or weight in trained) and mean not in fixed
        loss = self._loss(module, inputs, np.float64 if exact else np.float32)
        loss.backward()
        parameters = module.named_parameters(remove_duplicate=False)
        return loss.item(), {name: tensor.grad.numpy() for name, tensor in parameters if tensor.grad is not None}

    def untrained(self, gradients: Mapping[str, Array], trained: Collection[str]) -> list[str]:
        """The parameters with a gradient that are not trained, under any of their names."""
        parameters = dict(self._module.named_parameters(remove_duplicate=False))
        known = {id(parameters[name]) for name in trained}
        return [name for name, values in gradients.items() if id(parameters[name]) not in known and values.any()]

    def stepper(self, rate: float, *, channels_last: bool) -> Callable[[Inputs], float]:
        import torch

        module = copy.deepcopy(self._module).train()
        options = self._options
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for tensor in module.parameters():
            tensor.data = tensor.data.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor.data
        optimizer = _optimizer(module.parameters(), options, rate)

        def step(inputs: Inputs) -> float:
            optimizer.zero_grad()
            loss = self._loss(module, inputs, np.float32, layout)
            loss.backward()
            if options.optimizer != "none":
                optimizer.step()
            return float(loss.item())

        return step

    def _loss(self, module: Any, inputs: Inputs, dtype: type, layout: Any = None) -> Any:
        import torch

        given = {n: torch.tensor(x.astype(dtype, copy=False) if x.dtype.kind == "f" else x) for n, x in inputs.items()}
        _, labels = given.popitem()
        given = {n: x.contiguous(memory_format=layout) if layout and x.ndim == 4 else x for n, x in given.items()}
        try:
            return _loss_of(output_tensors(call_module(module, given, self._call))[0], labels, self._options)
        except Exception as error:  # the user's code runs here
            raise NetconvError(f"--torch {self._spec} cannot train on these inputs: {gist(error)}") from error


def updater(
    weights: Mapping[str, Array], options: TrainingOptions, rate: float
) -> Callable[[Mapping[str, Array], Mapping[str, Array]], dict[str, Array]]:
    """A step of `torch.optim` for weights like these. It takes their values and gradients, and keeps its moments."""
    import torch

    tensors = {name: torch.zeros(values.shape, dtype=torch.float64) for name, values in weights.items()}
    optimizer = _optimizer(tensors.values(), options, rate)

    def update(values: Mapping[str, Array], gradients: Mapping[str, Array]) -> dict[str, Array]:
        for name, tensor in tensors.items():
            tensor.copy_(torch.tensor(values[name]))
            tensor.grad = torch.tensor(gradients[name], dtype=torch.float64)
        optimizer.step()
        return {name: tensor.numpy().copy() for name, tensor in tensors.items()}

    return update


def _loss_of(output: Any, labels: Any, options: TrainingOptions) -> Any:
    from torch.nn import functional

    if options.loss != "cross-entropy":
        name = "mse_loss" if options.loss == "mse" else options.loss.replace("-", "_")
        return getattr(functional, name)(output, labels)
    scores = (output.log() if _ends_in_softmax(output) else output).movedim(options.axis_of_classes, 1)
    labels = labels.movedim(options.axis_of_classes, 1) if options.soft_labels else labels
    return functional.cross_entropy(
        scores, labels, ignore_index=options.ignore_index, label_smoothing=options.label_smoothing
    )


def _optimizer(parameters: Iterable[Any], options: TrainingOptions, rate: float) -> Any:
    import torch

    kinds = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop}
    given = options.model_dump(include={"momentum", "betas", "eps", "weight_decay"}, exclude_defaults=True)
    return kinds.get(options.optimizer, torch.optim.SGD)(parameters, lr=rate, **given)


def _ends_in_softmax(output: Any) -> bool:
    """Whether the output comes from a Softmax. netconv's loss then takes the logits, which equal its logarithm."""
    step = output.grad_fn
    while step is not None and step.name().startswith(_MOVES):
        step = step.next_functions[0][0]
    return step is not None and bool(step.name().startswith("SoftmaxBackward"))
