"""What netconv knows of each operator, a file for each category. `table.py` gathers them."""
