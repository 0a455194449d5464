"""Times one network with the GPU family's kernels, beside PyTorch with cuDNN, and prints the figures as JSON.

python -m benchmarks.gpu resnet50 16 [--train] [--tune SECONDS]

Both engines work on data that is already on the device, and each run ends when the device is idle.
"""

import argparse
import json

import netconv
from examples.vovnet import build_vovnet
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.benchmark.timing import time_calls
from netconv.workflows.tuning.workflow import tune


def source_of(name, train):
    if name == "vovnet":  # the only one that needs no PyTorch
        return build_vovnet()
    from tests.support.public_models import model_path
    from tests.support.trained_models import trainable_path

    return (trainable_path if train else model_path)(name)


def torch_figures(name, batch, train, iters):
    import torch
    import torchvision

    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module, x = torchvision.models.get_model(name).train(train).to(where), torch.randn(batch, 3, 224, 224, device=where)
    optimizer, labels = torch.optim.SGD(module.parameters()), torch.zeros(batch, dtype=torch.long, device=where)

    def run():
        with torch.inference_mode(not train):
            scores = module(x)
        if train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
        torch.get_device_module(where).synchronize()

    figures = {"torch": f"{torch.__version__} on {torch.cuda.get_device_name() if where.type == 'cuda' else 'the CPU'}"}
    torch.backends.cudnn.benchmark = True
    for key, allowed in (("torch_ms", False), ("torch_tf32_ms", True)):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
        figures[key] = time_calls(run, min(5, iters), iters).median_ms
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network")
    parser.add_argument("batch", type=int)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--device", default="gpu", help="as for netconv; a CPU rehearses the script")
    parser.add_argument("--iters", type=int, default=30)
    options = parser.parse_args()
    model = netconv.convert(source_of(options.network, options.train))
    runtime = {"device": options.device, "kernel_family": "gpu"}
    if options.tune:
        fitted, inputs = gather_inputs(model, InputRequest(batch=options.batch))
        with inspecting(netconv.Session(fitted, **runtime)) as inspector:
            tune(inspector, inputs, options.tune, lambda done: None, rewrites=False)
    method = {"feed": "resident", "warmup": min(5, options.iters), "iters": options.iters, "per_layer": True}
    timing = netconv.bench(model, batch=options.batch, train=options.train, **method, **runtime)
    slowest = sorted(timing.layers, key=lambda layer: -layer.device_ms)[:12]
    figures = {"device": timing.device, "netconv_ms": timing.median_ms, "tuned": timing.tuned}
    figures["slowest"] = [f"{each.name}: {each.device_ms:.3f} ms in {each.kernel}" for each in slowest]
    if options.network != "vovnet":
        figures |= torch_figures(options.network, options.batch, options.train, options.iters)
    if not options.train:
        figures["agrees"] = netconv.validate(model, batch=options.batch, tolerance=1e-4, **runtime).passed
    print(json.dumps(figures))
    raise SystemExit(figures.get("agrees") is False)


if __name__ == "__main__":
    main()
