"""TfIdfVectorizer."""

from netconv.model.ops.record import Operator

OPERATORS = [Operator("TfIdfVectorizer")]
