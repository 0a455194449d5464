"""The description's structure, and each operator's options with DLPrimitives' defaults."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from netconv.base.limits import MOST_ELEMENTS, MOST_LAYERS
from netconv.formats.native.schema import Digest, FileName, Name

MOST_AXES = 8

Integer = Annotated[int, Field(ge=-MOST_ELEMENTS, le=MOST_ELEMENTS)]
Count = Annotated[int, Field(ge=1, le=MOST_ELEMENTS)]
Offset = Annotated[int, Field(ge=0, le=MOST_ELEMENTS)]
Number = Annotated[float, Field(ge=-3.5e38, le=3.5e38)]
Extents = Annotated[list[Count], Field(min_length=1, max_length=MOST_AXES)]
Axes = Annotated[list[Integer], Field(max_length=MOST_AXES)]
_TWICE = BeforeValidator(lambda value: value if isinstance(value, list) else [value, value])
Counts = Annotated[tuple[Count, Count], _TWICE]
Offsets = Annotated[tuple[Offset, Offset], _TWICE]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Input(Entry):
    name: Name
    shape: Extents
    dtype: Literal["float", "float32", "int", "int32"] = "float"


class WeightedOutput(Entry):
    name: Name
    loss_weight: float = 1


class Operator(Entry):
    name: Name
    type: Name
    inputs: list[Name] = []
    outputs: Annotated[list[Name], Field(min_length=1, max_length=1)]
    params: list[str] = []
    options: dict[str, Any] = {}
    frozen: bool = False


class Network(Entry):
    inputs: list[Input]
    outputs: Annotated[list[Name | WeightedOutput], Field(min_length=1)]
    operators: Annotated[list[Operator], Field(max_length=MOST_LAYERS)]
    # netconv's addition, which DLPrimitives ignores: the digest of each weights file that was written with it.
    netconv_weights: dict[FileName, Digest] = {}


class Activated(Entry):
    activation: Literal["identity", "relu", "relu6", "sigmoid", "tanh"] = "identity"


class Convolution(Activated):
    channels_out: Count
    channels_in: Integer = -1
    groups: Count = 1
    bias: bool = True
    kernel: Counts
    stride: Counts = (1, 1)
    pad: Offsets = (0, 0)
    dilate: Counts = (1, 1)
    fwd_algo: str = ""
    bwd_data_algo: str = ""
    bwd_filter_algo: str = ""


class TransposedConvolution(Convolution):
    output_pad: Offsets = (0, 0)


class InnerProduct(Activated):
    outputs: Count
    inputs: Integer = -1
    bias: bool = True


class Elementwise(Activated):
    operation: Literal["sum", "prod", "max"] = "sum"
    coef1: Number = 1
    coef2: Number = 1


class GlobalPooling(Entry):
    mode: Literal["max", "avg"] = "max"


class Pooling(GlobalPooling):
    kernel: Counts
    stride: Counts = (1, 1)
    pad: Offsets = (0, 0)
    count_include_pad: bool = False
    ceil_mode: bool = False


class BatchNorm(Entry):
    features: Integer = -1
    eps: Number = 1e-5
    momentum: float = 0.1
    affine: bool = True
    use_global_stats: bool = False


class Softmax(Entry):
    log: bool = False


class Concat(Entry):
    dim: Offset = 1


class Slice(Concat):
    begin: Offset = 0
    end: Integer = -1


class Reshape(Entry):
    dims: Axes


class Squeeze(Entry):
    dims: Axes = []
    all: bool | None = None


class Reduction(Entry):
    method: Literal["sum", "sumsq", "abssum", "mean"] = "sum"
    keep_dim: bool = True
    output_scale: Number = 1
    dims: Axes = []
    start_axis: Offset = 0


class Threshold(Entry):
    threshold: Number = 0


class Hardtanh(Entry):
    min_val: Number = -1
    max_val: Number = 1


class Parameter(Entry):
    shape: Extents
    dtype: Literal["float", "float32"] = "float"
    is_trainable: bool = True


# The same operators under ONNX's names.
ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}
OPERATIONS = {"sum": "Add", "prod": "Mul", "max": "Max"}
POOLS = {"max": "MaxPool", "avg": "AveragePool"}
REDUCTIONS = {"sum": "ReduceSum", "sumsq": "ReduceSumSquare", "abssum": "ReduceL1", "mean": "ReduceMean"}
