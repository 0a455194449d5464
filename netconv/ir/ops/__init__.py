"""What netconv knows of each operator, a file for each family. `table.py` gathers them."""
