"""A model's inputs and outputs as files: arrays, images, folders of them, and class names."""
