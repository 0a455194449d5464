"""Each operator's lowering. A file here has the name of the one in netconv/ir/ops/ that holds its records."""
