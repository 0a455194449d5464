"""Graph rewrites: one file for each pass, one ordered list (`registry`) and one `driver`."""
