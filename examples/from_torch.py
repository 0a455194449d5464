"""From a torchvision module to a validated, timed model, without a shell.

python -m examples.from_torch
"""

import torch
import torchvision

import netconv


def main(name: str = "resnet18", size: int = 224) -> None:
    module, image = torchvision.models.get_model(name).eval(), torch.randn(1, 3, size, size)
    model = netconv.convert(module, example_inputs=(image,))

    validation = netconv.validate(model, torch=module, inputs=image)
    print(validation)
    if not validation.passed:
        raise SystemExit(1)
    print(netconv.bench(model, vs=["onnxruntime", "torch"], torch=module))

    (scores,) = netconv.Session(model).run(image).values()
    print(f"The top class is {scores.argmax()}.")


if __name__ == "__main__":
    main()
