"""Times a model, alone and beside other engines."""
