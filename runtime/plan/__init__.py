"""The plan: all that running a model takes, as plain data. It needs neither the compiler nor a driver."""
