"""Converting a model: its options, the workflow, re-batching, saving, and the summary of what was done."""
