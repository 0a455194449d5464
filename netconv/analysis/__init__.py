"""What can be found out about a model without running it."""
