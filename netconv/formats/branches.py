"""Makes what the branches of an If read into inputs of that If, and moves their constants out to the weights."""

from collections.abc import Sequence

from netconv.model.operators import Operation, Subgraph, constant_of
from netconv.model.types import Array


def close_branches(operations: Sequence[Operation], constants: dict[str, Array], taken: set[str]) -> None:
    taken.update(name for operation in operations for name in operation.outputs)
    for operation in operations:
        if operation.op != "If":
            continue
        sources = {name: _close(branch, constants, taken) for name, branch in sorted(operation.attrs.items())}
        outer = list(dict.fromkeys(name for reads in sources.values() for name in reads))
        operation.inputs += outer
        for name, reads in sources.items():
            operation.attrs[name].inputs = [reads.get(tensor, "") for tensor in outer]


def _close(branch: Subgraph, constants: dict[str, Array], taken: set[str]) -> dict[str, str]:
    """What the branch reads from outside: its own name for each, by the name outside."""
    close_branches(branch.operations, constants, taken)
    reads = {}
    defined = {""}
    for operation in branch.operations:
        operation.name = operation.name or operation.outputs[0]
        defined.update(operation.outputs)
        if operation.op == "Constant":
            name = own = operation.outputs[0]
            while name in taken:
                name += "_"
            taken.add(name)
            constants[name], reads[name] = constant_of(operation.attrs), own
    branch.operations = [operation for operation in branch.operations if operation.op != "Constant"]
    used = [name for operation in branch.operations for name in operation.inputs] + branch.outputs
    return reads | {name: name for name in used if name not in defined}
