"""`netconv.bench`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any, Literal

from netconv.api.requests import (
    CHECKED_LATER,
    BenchRequest,
    File,
    Numbers,
    input_request,
    optional_path,
    torch_model,
    words_in,
)
from netconv.api.results import BenchResult
from netconv.api.session import plan_opener, session_opener
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.base.progress import Progress
from netconv.base.training_options import LossName, OptimizerName
from netconv.data.images import ImageOptions
from netconv.ir.graph import Model
from netconv.kernels.core.target import Family
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.plan.files import is_plan
from netconv.runtime.session import Session
from netconv.workflows.benchmark.decoding import benchmark_decoding
from netconv.workflows.benchmark.feeds import Feed
from netconv.workflows.benchmark.sweep import benchmark_sweep, parse_sweep
from netconv.workflows.benchmark.workflow import BenchOptions, Workload, benchmark
from netconv.workflows.compiling.plan_models import PlanFile
from netconv.workflows.conversion.workflow import ModelLike, file_of, opened, training_options


@checked_call(**CHECKED_LATER)
def bench(
    model: ModelLike,
    *,
    warmup: int = 5,
    iters: int = 20,
    feed: Feed = "host",
    sweep: str | None = None,
    decode: int | None = None,
    per_layer: bool = False,
    vs: str | Sequence[str] = (),
    torch: Any = None,
    weights: File | None = None,
    onnx: File | None = None,
    inputs: Any = None,
    input_shape: Mapping[str, Sequence[int] | int] | None = None,
    batch: int | None = None,
    seed: int = 0,
    resize: Numbers | None = None,
    crop: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    device: int | str | None = None,
    kernel_family: Family | None = None,
    kernels: Mapping[str, str] | None = None,
    local_sizes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    keep_fp32: str | Sequence[str] = (),
    state: Mapping[str, str] | Literal["auto"] | None = None,
    use_tuning: bool = True,
    check_kernels: bool = True,
    merge_launches: bool = True,
    progress: Progress = iter,
    train: bool = False,
    loss: LossName | None = None,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    soft_labels: bool | None = None,
    label_smoothing: float | None = None,
    optimizer: OptimizerName | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    freeze: str | Sequence[str] | None = None,
    unfreeze: str | Sequence[str] | None = None,
) -> BenchResult:
    """Times a model or a plan, alone or beside other engines, as `netconv bench` does for one model and batch.

    - `warmup` runs come before the `iters` timed ones.
    - `feed` says where each run's inputs come from: they stay on the device ("resident"), are copied from arrays
      ("host"), or are read from the folder `inputs` ("files").
    - `sweep`, such as "length=8:128", draws a new size of that dimension for each run.
    - `decode` times that many steps of a decoder or a stream, with its state.
    - `per_layer` adds each layer's status, kernel and time.
    - `vs` names other engines to time: "onnxruntime", "openvino" or "torch". `torch` and `weights` give PyTorch its
      model, and `onnx` gives the others theirs.
    - `train` times the model's training step.
    - The other keywords are those of `validate`.
    """
    runtime = RuntimeOptions.from_keywords(
        device=device,
        kernel_family=kernel_family,
        kernels=kernels,
        local_sizes=local_sizes,
        precision=precision,
        keep_fp32=keep_fp32,
        state=state,
        use_tuning=use_tuning,
        check_kernels=check_kernels,
        merge_launches=merge_launches,
        seed=seed,
        progress=progress,
    )
    request = BenchRequest(
        inputs=input_request(inputs, input_shape, batch, seed, ImageOptions.of(resize, crop, mean, std)),
        runtime=runtime,
        training=training_options(
            train=train,
            loss=loss,
            ignore_index=ignore_index,
            class_axis=class_axis,
            soft_labels=soft_labels,
            label_smoothing=label_smoothing,
            optimizer=optimizer,
            lr=lr,
            momentum=momentum,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            freeze=freeze,
            unfreeze=unfreeze,
        ),
        torch=torch_model(torch, weights),
        onnx=optional_path(onnx),
        options=BenchOptions(index(warmup), index(iters), feed, words_in(vs), per_layer),
        sweep=sweep,
        decode=None if decode is None else index(decode),
    )
    return run_benchmark(model, request)


def run_benchmark(model: ModelLike, request: BenchRequest) -> BenchResult:
    """Does the work of the function, and of the command for one model and batch."""
    origin = file_of(model) or opened(model)
    workload = Workload(origin, request.inputs, request.onnx, request.torch, request.step_options)
    options, runtime = request.options, request.runtime
    open_session: Callable[[Model], Session] = session_opener(runtime)
    if isinstance(origin, Path) and is_plan(origin):
        plan = PlanFile(origin)
        workload = _plan_workload(plan, request)
        open_session = plan_opener(origin, runtime)
        runtime = replace(runtime, state=plan.pairs)

    def open_with_state(model: Model, pairs: Mapping[str, str]) -> Session:
        return open_session(model) if workload.plan else session_opener(replace(runtime, state=pairs))(model)

    if request.decode:
        report = benchmark_decoding(workload, options, open_with_state, runtime.state or "auto", request.decode)
    elif request.sweep is not None:
        report = benchmark_sweep(workload, options, open_session, *parse_sweep(request.sweep))
    else:
        report = benchmark(workload, options, open_session)
    return BenchResult.of(report)


def _plan_workload(plan: PlanFile, request: BenchRequest) -> Workload:
    if request.training.train:
        raise NetconvError(f"--train needs the model, and {plan.path} is a compiled plan.")
    if request.decode and not plan.pairs:
        raise NetconvError(f"--decode needs a state, and {plan.path} has none. Compile it with --state.")
    inputs = plan.fitted(request.inputs, starts_empty=bool(request.decode))
    if request.sweep is not None:
        sums = {dimension.name for dimension in plan.compiled.signature.dimensions if dimension.terms}
        left_open = sums | {parse_sweep(request.sweep)[0]} - request.inputs.shapes.keys()
        inputs = replace(inputs, shapes={name: size for name, size in inputs.shapes.items() if name not in left_open})
    return Workload(plan.model_or_stand_in(), inputs, request.onnx, request.torch, plan=plan.path)
