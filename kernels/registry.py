"""Every kernel variant."""

from typing import Any

from netconv.kernels.attention.attention_rows import RowAttention
from netconv.kernels.attention.attention_teams import CooperativeAttention
from netconv.kernels.conv.conv_depthwise import DepthwiseConv
from netconv.kernels.conv.conv_direct import DirectConv
from netconv.kernels.conv.conv_expanded import ExpandedConv, InvertedResidual
from netconv.kernels.conv.conv_gated import GatedPointwiseConv
from netconv.kernels.conv.conv_plain import PlainConv
from netconv.kernels.conv.conv_pointwise import PointwiseConv
from netconv.kernels.conv.conv_separable import SeparableConv
from netconv.kernels.conv.conv_stem import StemConv
from netconv.kernels.conv.conv_winograd import PooledWinogradConv, WinogradConv
from netconv.kernels.conv.conv_winograd_gemm import GemmWinogradConv
from netconv.kernels.conv.conv_winograd_local import LocalWinogradConv
from netconv.kernels.conv.conv_winograd_strided import StridedWinogradConv
from netconv.kernels.conv.weight_gradient import DepthwiseWeightGradient, TiledWeightGradient
from netconv.kernels.core.variant import Variant
from netconv.kernels.elementwise.elementwise import ElementwiseKernel
from netconv.kernels.gemm.gemm_dots import DotGemm
from netconv.kernels.gemm.gemm_plain import PlainGemm
from netconv.kernels.gemm.gemm_scaled import ScaledGemm, WideningGemm
from netconv.kernels.gemm.gemm_sparse import SparseGemm
from netconv.kernels.gemm.gemm_tiled import TiledGemm
from netconv.kernels.gemm.product_local import LeanConv, LeanGemm, LocalConv, LocalGemm, LocalWeightGradient
from netconv.kernels.gemm.product_registers import RegisterConv, RegisterGemm
from netconv.kernels.gemm.product_tensor import TensorConv, TensorGemm
from netconv.kernels.pool.pool import PoolGradientKernel, PoolKernel
from netconv.kernels.pool.roi_align import RoiAlignKernel
from netconv.kernels.reduce.channel_sums import ChannelSumsKernel
from netconv.kernels.reduce.normalize_rows import CooperativeNormalize, NormalizeKernel
from netconv.kernels.reduce.quantization_range import QuantizationRangeKernel
from netconv.kernels.reduce.reduce import ReduceKernel
from netconv.kernels.reduce.reduce_teams import CooperativeReduce
from netconv.kernels.reduce.scan import ScanKernel
from netconv.kernels.search.compact import CompactKernel
from netconv.kernels.search.scatter import ScatterKernel
from netconv.kernels.search.suppress import SuppressKernel
from netconv.kernels.search.top_k import TopKKernel

_GPU_PRODUCTS = (LocalConv(), RegisterConv(), LocalGemm(), RegisterGemm())
_FUSED_CONVS = (SeparableConv(), GatedPointwiseConv(), ExpandedConv(), InvertedResidual())

VARIANTS: tuple[Variant[Any], ...] = (
    DepthwiseConv(),
    PointwiseConv(),
    StemConv(),
    DirectConv(),
    WinogradConv(),
    StridedWinogradConv(),
    PooledWinogradConv(),
    *_FUSED_CONVS,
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
    CooperativeAttention(),
    ElementwiseKernel(),
    PoolKernel(),
    RoiAlignKernel(),
    ReduceKernel(),
    CooperativeReduce(),
    NormalizeKernel(),
    CooperativeNormalize(),
    ScanKernel(),
    ScatterKernel(),
    TopKKernel(),
    CompactKernel(),
    SuppressKernel(),
    DepthwiseWeightGradient(),
    TiledWeightGradient(),
    LocalWeightGradient(),
    PoolGradientKernel(),
    ChannelSumsKernel(),
    *(variant.for_integers() for variant in (DepthwiseConv(), PointwiseConv(), StemConv(), DirectConv(), TiledGemm())),
    *(variant.for_integers() for variant in (*_FUSED_CONVS, *_GPU_PRODUCTS)),
    *(variant.widened() for variant in _GPU_PRODUCTS),
    *(variant.in_half() for variant in (*_GPU_PRODUCTS, CooperativeAttention())),
    TensorConv(),
    TensorGemm(),
    *(variant.for_integers() for variant in (WinogradConv(), PlainConv(), PlainGemm())),
    ScaledGemm(),
    WideningGemm(),
    QuantizationRangeKernel(),
)
