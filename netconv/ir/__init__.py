"""The graph, its operators and its types, and the ways to build and change it."""
