"""What a compiled plan remembers of how it was made."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class PlanOrigin:
    """Paths are relative to the plan's folder, and empty if there was no such file."""

    options: dict[str, Any] = field(default_factory=dict)  # the keywords of `Session` that compiling has fixed
    kernel_family: str = ""
    model: str = ""
    model_sha256: str = ""
    source: str = ""  # the model's ONNX file
    source_sha256: str = ""
    source_options: dict[str, Any] = field(default_factory=dict)  # with which that was converted

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**json.loads(text))
