"""Every kernel variant."""

from typing import Any

from netconv.kernels.core.variant import Variant
from netconv.kernels.cpu.attention_rows import RowAttention
from netconv.kernels.cpu.conv_direct import DirectConv
from netconv.kernels.cpu.conv_expanded import ExpandedConv, InvertedResidual
from netconv.kernels.cpu.conv_gated import GatedPointwiseConv
from netconv.kernels.cpu.conv_pointwise import PointwiseConv
from netconv.kernels.cpu.conv_separable import SeparableConv
from netconv.kernels.cpu.conv_stem import StemConv
from netconv.kernels.cpu.conv_winograd import PooledWinogradConv, WinogradConv
from netconv.kernels.cpu.conv_winograd_strided import StridedWinogradConv
from netconv.kernels.cpu.gemm_dots import DotGemm
from netconv.kernels.cpu.gemm_sparse import SparseGemm
from netconv.kernels.cpu.gemm_tiled import TiledGemm
from netconv.kernels.generic.channel_sums import ChannelSumsKernel
from netconv.kernels.generic.compact import CompactKernel
from netconv.kernels.generic.conv_depthwise import DepthwiseConv
from netconv.kernels.generic.conv_plain import PlainConv
from netconv.kernels.generic.elementwise import ElementwiseKernel
from netconv.kernels.generic.gemm_plain import PlainGemm
from netconv.kernels.generic.gemm_scaled import ScaledGemm, WideningGemm
from netconv.kernels.generic.normalize_rows import NormalizeKernel, TeamNormalize
from netconv.kernels.generic.pool import PoolGradientKernel, PoolKernel
from netconv.kernels.generic.quantization_range import QuantizationRangeKernel
from netconv.kernels.generic.reduce import ReduceKernel
from netconv.kernels.generic.roi_align import RoiAlignKernel
from netconv.kernels.generic.scan import ScanKernel
from netconv.kernels.generic.scatter import ScatterKernel
from netconv.kernels.generic.suppress import SuppressKernel
from netconv.kernels.generic.top_k import TopKKernel
from netconv.kernels.generic.weight_gradient import DepthwiseWeightGradient, TiledWeightGradient
from netconv.kernels.gpu.attention_teams import TeamAttention
from netconv.kernels.gpu.conv_winograd_gemm import GemmWinogradConv
from netconv.kernels.gpu.conv_winograd_local import LocalWinogradConv
from netconv.kernels.gpu.product_local import LeanConv, LeanGemm, LocalConv, LocalGemm
from netconv.kernels.gpu.product_registers import RegisterConv, RegisterGemm
from netconv.kernels.gpu.reduce_teams import TeamReduce

VARIANTS: tuple[Variant[Any], ...] = (
    DepthwiseConv(),
    PointwiseConv(),
    StemConv(),
    DirectConv(),
    WinogradConv(),
    StridedWinogradConv(),
    PooledWinogradConv(),
    SeparableConv(),
    GatedPointwiseConv(),
    ExpandedConv(),
    InvertedResidual(),
    LocalConv(),
    RegisterConv(),
    LeanConv(),
    GemmWinogradConv(),
    LocalWinogradConv(),
    PlainConv(),
    TiledGemm(),
    DotGemm(),
    SparseGemm(),
    LocalGemm(),
    LeanGemm(),
    RegisterGemm(),
    PlainGemm(),
    RowAttention(),
    TeamAttention(),
    ElementwiseKernel(),
    PoolKernel(),
    RoiAlignKernel(),
    ReduceKernel(),
    TeamReduce(),
    NormalizeKernel(),
    TeamNormalize(),
    ScanKernel(),
    ScatterKernel(),
    TopKKernel(),
    CompactKernel(),
    SuppressKernel(),
    DepthwiseWeightGradient(),
    TiledWeightGradient(),
    PoolGradientKernel(),
    ChannelSumsKernel(),
    *(variant.for_integers() for variant in (DepthwiseConv(), PointwiseConv(), StemConv(), DirectConv(), TiledGemm())),
    *(variant.for_integers() for variant in (LocalConv(), RegisterConv(), LocalGemm(), RegisterGemm())),
    *(variant.for_integers() for variant in (WinogradConv(), PlainConv(), PlainGemm())),
    ScaledGemm(),
    WideningGemm(),
    QuantizationRangeKernel(),
)
