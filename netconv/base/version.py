"""Here, and not in the package's metadata, so that a checkout knows it without being installed."""

VERSION = "0.1.0"
