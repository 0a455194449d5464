"""The network files of DLPrimitives: a JSON description, with weights as .dlp or HDF5."""
