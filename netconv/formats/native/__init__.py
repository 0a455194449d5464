"""netconv's own format."""
