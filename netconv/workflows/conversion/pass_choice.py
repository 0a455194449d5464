"""Works out, from a conversion's options, which passes run and which layers they leave alone."""

from collections import defaultdict
from collections.abc import Iterable

from netconv.analysis.selectors import LayerIndex
from netconv.base.errors import NetconvError, suggestion
from netconv.ir.records import Decision
from netconv.passes.base import PassOptions
from netconv.passes.manager import PassChoice
from netconv.passes.registry import all_passes
from netconv.workflows.conversion.options import ConvertOptions


def choose_passes(options: ConvertOptions, index: LayerIndex) -> PassChoice:
    """Resolves the names of passes and layers. A pass that is both enabled and disabled is off."""
    if options.passes is None:
        enabled = {known_pass.name for known_pass in all_passes() if known_pass.default}
    else:
        enabled = _pass_names([names for names in options.passes if names != "none"], "--passes")
    enabled |= _pass_names(options.enable_pass, "--enable-pass")
    pass_options = PassOptions(
        relu6_to_relu=options.relu6_to_relu,
        quantize=options.quantize,
        quantize_weights=options.quantize_weights,
        keep_int8={name for selectors in options.keep_int8 for name in index.select(selectors, "--keep-int8")},
        precision=options.precision,
    )
    enabled |= {known_pass.name for known_pass in all_passes() if known_pass.is_requested(pass_options)}
    disabled_layers: dict[str, set[str]] = defaultdict(set)
    for entry in options.disable_pass:
        names, is_limited, selectors = entry.partition("=")
        for name in _pass_names([names], "--disable-pass"):
            if is_limited:
                disabled_layers[name] |= index.select(selectors, f"--disable-pass {name}")
            else:
                enabled.discard(name)
    untouched = {name for selectors in options.disable_fusing for name in index.select(selectors, "--disable-fusing")}
    return PassChoice(enabled, untouched, disabled_layers, pass_options)


def options_for_onnx(options: ConvertOptions) -> ConvertOptions:
    """Switches off the passes that do not suit an ONNX file, unless the options name them."""
    if options.passes is not None:
        return options
    named = _pass_names(options.enable_pass, "--enable-pass")
    unsuitable = [known_pass.name for known_pass in all_passes() if not known_pass.suits_onnx]
    return options.extended_by(ConvertOptions(disable_pass=[name for name in unsuitable if name not in named]))


def _pass_names(lists: Iterable[str], option: str) -> set[str]:
    known = [known_pass.name for known_pass in all_passes()]
    names = [name.strip() for text in lists for name in text.split(",") if name.strip()]
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" The passes are {', '.join(known)}."
            raise NetconvError(f"{option}: there is no pass {name!r}.{hint}")
    return set(names)


def switch_for(decision: Decision) -> str:
    """Returns the value of --disable-pass that prevents a rewrite, by its last layer, which fewest others share."""
    return f"{decision.pass_name}={decision.layers[-1]}"
