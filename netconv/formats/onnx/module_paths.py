"""Recovers a layer's PyTorch module path, such as `layer1.0.conv1`, from what the exporters leave."""

import ast
from collections.abc import Iterable

import onnx


def module_paths(node: onnx.NodeProto, weights: Iterable[str]) -> tuple[str, ...]:
    # A Conv that the exporter folded carries its BatchNorm's path. Its weight still has its own.
    owners = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    paths = [_from_metadata(node), _from_name(node.name), *owners]
    return tuple(dict.fromkeys(filter(None, paths)))


def _from_metadata(node: onnx.NodeProto) -> str:
    """The path from the dynamo exporter, which lists the enclosing modules and then the traced call."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2])
            except (ValueError, SyntaxError, LookupError, TypeError):
                return ""
    return ""


def _from_name(name: str) -> str:
    """The path from a TorchScript name. In `/layer1/layer1.0/conv1/Conv`, an indexed child repeats its parent."""
    if not name.startswith("/"):
        return ""
    parts: list[str] = []
    for scope in name.split("/")[1:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)
