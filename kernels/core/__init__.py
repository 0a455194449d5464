"""What all kernels share: problems, views, expressions, launches and common templates."""
