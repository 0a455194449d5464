"""The fused patterns: attention, RMSNorm and rotary embeddings. Each is lowered to one problem."""
