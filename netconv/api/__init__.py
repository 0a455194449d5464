"""The public functions that go through several workflows. The commands call them too."""
