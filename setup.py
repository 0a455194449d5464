"""Finds the packages. Three stand at the root and install inside netconv, as PyPI has others by their names."""

from setuptools import find_packages, setup

ROOTS = {"netconv": "netconv"} | {f"netconv.{name}": name for name in ("kernels", "passes", "runtime")}
FOUND = {f"{root}.{inner}" for root, folder in ROOTS.items() for inner in find_packages(folder)}

setup(packages=sorted({*ROOTS, *FOUND}), package_dir=ROOTS)
