"""The JSON file's structure. `docs/netconv.schema.json` is generated from these classes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, StringConstraints

from netconv.base.limits import MOST_ELEMENTS, MOST_LAYERS
from netconv.ir.fusion import GroupKind
from netconv.ir.records import Outcome
from netconv.ir.types import ExtraType, StorableType

VERSION = 3  # the newest. A model is written in the oldest version that can hold it.

Name = Annotated[str, StringConstraints(min_length=1)]
FileName = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$")]
Extent = Annotated[int, Field(ge=0, le=MOST_ELEMENTS)]
Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


class Entry(BaseModel):
    # A misspelt key must not be ignored: it may be the one that turns something off.
    model_config = ConfigDict(extra="forbid", strict=True)


class WeightsEntry(Entry):
    """The HDF5 file, relative to the JSON."""

    file: FileName
    sha256: Digest


class SourceEntry(Entry):
    """The ONNX file, relative to the JSON, and the options that it was converted with."""

    file: FileName
    sha256: Digest
    options: dict[str, Any] = {}


class TensorEntry(Entry):
    """A string or null in the shape is a dynamic size. A null shape has unknown rank.

    A sequence, map or optional has a null dtype, and ONNX's TypeProto as its `container`.
    """

    name: Name
    dtype: StorableType | ExtraType | None
    shape: list[Extent | str | None] | None
    container: dict[str, Any] | None = None


class ConstantEntry(Entry):
    """A tensor whose values are in the HDF5 file. A float32 one may be `stored_as` float16."""

    name: Name
    dtype: StorableType | ExtraType
    shape: list[Extent]
    dataset: Name
    stored_as: Literal["float16"] | None = None


class OperationEntry(Entry):
    """An ONNX node. `options` holds its attributes."""

    name: Name
    type: Name
    inputs: list[str]
    outputs: Annotated[list[str], Field(min_length=1)]
    options: dict[str, Any] = {}
    folded: list[Name] = []


class GroupEntry(OperationEntry):
    """A node, with the nodes that run in its kernel. From version 3 on, a group without a `kind` is sequential."""

    kind: GroupKind | None = None
    fused: list[OperationEntry] = []


class BranchEntry(Entry):
    """A subgraph. `inputs` has its own names for the layer's last inputs, which it reads from outside."""

    inputs: list[str]
    layers: list[GroupEntry]
    outputs: list[Name]
    parameters: list[Name] = []
    types: list[TensorEntry] = []


class LayerEntry(GroupEntry):
    """A group of the main graph."""

    in_place: bool = False
    copied: list[NonNegativeInt] = []


class DecisionEntry(Entry):
    pass_name: Name = Field(alias="pass")
    layers: list[Name]
    outcome: Outcome
    reason: str = ""


class SourceLayerEntry(Entry):
    """A layer of the source, with the other names that select it. A `float16` one is now computed in float32."""

    name: Name
    type: Name
    tensors: list[str] = []
    modules: list[str] = []
    float16: bool = False


class StateEntry(Entry):
    """An input that takes its next value from an output. A constant of its name is its first value, or else zeros."""

    input: Name
    output: Name
    axes: list[int] = []


class TrainingEntry(Entry):
    """Makes the file a checkpoint. `options` are the training step's, and `sizes` the trained model's."""

    steps: Annotated[int, Field(ge=0, lt=2**63)]
    seed: NonNegativeInt
    options: dict[str, Any]
    sizes: dict[str, Any] = {}
    compiled_for: list[dict[str, list[Extent]]] = []
    moments: list[ConstantEntry] = []


class Document(Entry):
    """A netconv model."""

    format: Literal["netconv"]
    version: Literal[1, 2, 3]
    opset: Annotated[int, Field(ge=21)]
    weights: WeightsEntry
    source: SourceEntry | None = None
    inputs: list[TensorEntry]
    outputs: Annotated[list[TensorEntry], Field(min_length=1)]
    layers: Annotated[list[LayerEntry], Field(max_length=MOST_LAYERS)]
    constants: list[ConstantEntry] = []
    decisions: list[DecisionEntry] = []
    source_layers: list[SourceLayerEntry] = []
    metadata: dict[str, str] = {}
    domains: dict[str, int] = {}
    states: list[StateEntry] = []
    types: list[TensorEntry] = []
    training: TrainingEntry | None = None
