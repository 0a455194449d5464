"""PyTorch with cuDNN, as the peer that benchmarks/gpu.py measures against."""

import functools

import torch
import torchvision

from netconv.workflows.benchmark.timing import time_calls


class TorchNetwork:
    """A classifier of torchvision. In half precision it has channels last, which tensor cores need."""

    def __init__(self, name, mode, shape):
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        where = torch.cuda.get_device_name() if self._device.type == "cuda" else "the CPU"
        self.description = f"{torch.__version__} on {where}"
        self._mode = mode
        self._format = {"dtype": torch.float16, "memory_format": torch.channels_last} if mode == "fp16" else {}
        self._module = torchvision.models.get_model(name).train(mode == "train").to(self._device, **self._format)
        self._optimizer = torch.optim.SGD(self._module.parameters())
        self._on_host = torch.randn(shape)
        self._on_device = self._upload(self._on_host)
        self._labels = torch.zeros(shape[0] + 1, dtype=torch.long, device=self._device)
        # This loads the libraries. It has another batch size, since cuDNN keeps its first choice for each shape,
        # and has to make that choice on an idle device.
        self._run(self._upload(torch.randn(shape[0] + 1, *shape[1:])))
        torch.backends.cudnn.benchmark = True

    def timers(self, warmup, iters):
        """Returns a function that times one round, by the kind of figure and the engine's name."""

        def time_round(run, allows_tf32=False):
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allows_tf32
            return time_calls(run, warmup, iters).median_ms

        resident = functools.partial(self._run, self._on_device)
        timers = {("resident_ms", "PyTorch"): lambda: time_round(resident)}
        if self._mode != "fp16":
            timers["resident_ms", "PyTorch TF32"] = lambda: time_round(resident, allows_tf32=True)
        if self._mode != "train":
            timers["with_copies_ms", "PyTorch"] = lambda: time_round(self._run_with_copies)
        return timers

    def _upload(self, x):
        return x.to(self._device).to(**self._format)

    def _run(self, x):
        with torch.inference_mode(self._mode != "train"):
            scores = self._module(x)
        if self._mode == "train":
            self._optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, self._labels[: len(x)]).backward()
            self._optimizer.step()
        torch.get_device_module(self._device).synchronize()
        return scores

    def _run_with_copies(self):
        """From float32 on the host to float32 on the host, as in the other engines."""
        return self._run(self._upload(self._on_host)).float().cpu()
