"""netconv's execution provider, and its options."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import onnxruntime

from netconv.base.errors import suggestion
from netconv.onnxruntime.errors import InvalidOption
from netconv.runtime.options import RuntimeOptions

log = logging.getLogger(__name__)

NETCONV, CPU = "NetconvExecutionProvider", "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_TRUTHS = {"1": True, "true": True, "0": False, "false": False}


def get_available_providers() -> list[str]:
    return [NETCONV, CPU]


@dataclass(frozen=True)
class ProviderOptions:
    """The first three are this interface's own. The rest are keywords of `netconv.Session`."""

    fallback: bool = False
    cache: bool = True
    threads: int | None = None  # in the place of each session's `intra_op_num_threads`
    device: str | None = None
    kernel_family: str | None = None
    precision: str | None = None
    keep_fp32: str | None = None
    use_tuning: bool = True
    check_kernels: bool = True
    merge_launches: bool = True
    seed: int = 0

    def updated(self, given: Mapping[str, Any]) -> Self:
        """Takes each value as it is or as text, which is how ONNX Runtime passes them on."""
        types = {field.name: field.type for field in fields(self)}
        for name in given:
            if name not in types:
                raise InvalidOption(f"{NETCONV} has no option {name!r}.{suggestion(str(name), types)}")
        changes = {name: _parsed(name, value, types[name]) for name, value in given.items() if value is not None}
        options = replace(self, **changes)
        options.for_runtime()  # which checks them
        return options

    def as_text(self) -> dict[str, str]:
        return {name: str(value) for name, value in vars(self).items() if value is not None}

    def for_runtime(self) -> RuntimeOptions:
        keywords = {name: getattr(self, name, None) for name in vars(RuntimeOptions())}
        return RuntimeOptions.from_keywords(**keywords | {"keep_fp32": self.keep_fp32 and self.keep_fp32.split(",")})


def _parsed(name: str, value: Any, kind: Any) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if kind is bool:
        if text.lower() not in _TRUTHS:
            raise InvalidOption(f"The option {name} is True or False, not {value!r}.")
        return _TRUTHS[text.lower()]
    if kind in (int, int | None):
        if not text.isdecimal():
            raise InvalidOption(f"The option {name} is a whole number from 0 up, not {value!r}.")
        return int(text)
    return text


_defaults = ProviderOptions()


def set_defaults(given: Mapping[str, Any]) -> None:
    global _defaults
    _defaults = ProviderOptions().updated(given)


def split_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> tuple[ProviderOptions, list[tuple[str, dict[str, Any]]]]:
    """Returns netconv's options, and the other providers with theirs, which only a fallback uses."""
    listed: Providers = [providers] if isinstance(providers, str) else list(providers or ())
    if listed and provider_options:
        if len(listed) != len(provider_options) or not all(isinstance(name, str) for name in listed):
            raise InvalidOption("With provider_options, providers must be a list of as many names.")
        listed = [(str(name), options or {}) for name, options in zip(listed, provider_options, strict=True)]
    by_name: dict[str, dict[str, Any]] = {}
    for entry in listed:
        match entry:
            case str(name):
                by_name.setdefault(name, {})
            case (str(name), Mapping() as options):
                by_name.setdefault(name, dict(options))
            case _:
                raise InvalidOption(f"A provider is a name, or a name and a dict of options, and not {entry!r}.")
    for name in by_name.keys() - {NETCONV, *onnxruntime.get_all_providers()}:
        log.warning(f"There is no provider {name!r}, so its options are ignored.{suggestion(name, [NETCONV])}")
    return _defaults.updated(by_name.pop(NETCONV, {})), list(by_name.items())
