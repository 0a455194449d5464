"""The graph, its decisions and shape binding. Imports nothing else of netconv."""
