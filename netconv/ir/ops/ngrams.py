"""TfIdfVectorizer."""

from netconv.ir.ops.record import Operator

OPERATORS = [Operator("TfIdfVectorizer")]
