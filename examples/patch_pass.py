"""A pass from another package that adds nodes: it spells out an operator of ONNX Runtime's, so that netconv runs it."""

from netconv.passes import Pass, Patch, Stage


def match(model, node):
    if node.op != "com.microsoft.BiasGelu":
        return None
    patch = Patch([node], "BiasGelu is an Add and a Gelu")
    biased = patch.add("Add", node.inputs)
    return patch.replace(node.outputs[0], patch.add("Gelu", [biased]))


EXPAND_BIAS_GELU = Pass("expand-bias-gelu", "Writes BiasGelu in standard operators.", Stage.FOLD, match)
