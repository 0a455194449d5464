"""The passes that remove layers. They repeat until nothing changes."""
