"""Models of any number of nodes that are long chains of Concats, or one wide Concat."""

from functools import partial

from tests.support.graphs import make_model


def chain(nodes, layer="Conv(x, w{i})", parts="t{i}, p{i}"):
    """Each Concat adds a part to the one before it. Without a `layer`, no node computes that part."""
    links = nodes // 2 if layer else nodes
    link = f"p{{i}} = {layer} " * bool(layer) + f"t{{following}} = Concat<axis=1>({parts})"
    body = " ".join(link.format(i=i, following=i + 1) for i in range(links))
    weights = {f"w{i}": (1, 2, 1, 1) if layer else (1, 1, 2, 2) for i in range(links) if "w{i}" in link}
    return make_model(f"(float[1,2,2,2] x) => (float[] t{links})", f"t0 = Neg(x) {body}", **weights)


def fan(nodes, shares_weights=False):
    """Convolutions of one input, all in one Concat. With shared weights, they are duplicates."""
    names = ["w" if shares_weights else f"w{i}" for i in range(nodes)]
    body = " ".join(f"p{i} = Conv(x, {name})" for i, name in enumerate(names))
    body += f" y = Concat<axis=1>({', '.join(f'p{i}' for i in range(nodes))})"
    return make_model("(float[1,2,2,2] x) => (float[] y)", body, **dict.fromkeys(names, (1, 2, 1, 1)))


SHAPES = {
    "chain": chain,
    "chain that grows at the front": partial(chain, parts="p{i}, t{i}"),
    "chain whose layers read it": partial(chain, layer="ReduceMean<axes=[1]>(t{i})"),
    "chain of inputs": partial(chain, layer="", parts="t{i}, x"),
    "chain of inputs at the front": partial(chain, layer="", parts="x, t{i}"),
    "chain of constants": partial(chain, layer="", parts="t{i}, w{i}"),
    "fan": fan,
    "fan with shared weights": partial(fan, shares_weights=True),
}
