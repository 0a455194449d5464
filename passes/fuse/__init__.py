"""The passes that only mark layers, as fused or in place, and leave the graph as it is."""
