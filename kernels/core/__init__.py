"""What all kernels share: problems, views, formulas, launches and common templates."""
