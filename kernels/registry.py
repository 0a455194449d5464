"""Every kernel variant."""

from typing import Any

from netconv.kernels.conv_depthwise import DepthwiseConv
from netconv.kernels.conv_direct import DirectConv
from netconv.kernels.conv_plain import PlainConv
from netconv.kernels.conv_pointwise import PointwiseConv
from netconv.kernels.conv_separable import SeparableConv
from netconv.kernels.conv_stem import StemConv
from netconv.kernels.conv_winograd import PooledWinogradConv, WinogradConv
from netconv.kernels.conv_winograd_gemm import GemmWinogradConv
from netconv.kernels.elementwise import ElementwiseKernel
from netconv.kernels.gemm_plain import PlainGemm
from netconv.kernels.gemm_tiled import TiledGemm
from netconv.kernels.normalize_rows import NormalizeKernel, TeamNormalize
from netconv.kernels.pool import PoolKernel
from netconv.kernels.product_local import LocalConv, LocalGemm
from netconv.kernels.product_registers import RegisterConv, RegisterGemm
from netconv.kernels.reduce import ReduceKernel
from netconv.kernels.reduce_teams import TeamReduce
from netconv.kernels.scan import ScanKernel
from netconv.kernels.scatter import ScatterKernel
from netconv.kernels.top_k import TopKKernel
from netconv.kernels.variant import Variant

VARIANTS: tuple[Variant[Any], ...] = (
    DepthwiseConv(),
    PointwiseConv(),
    StemConv(),
    DirectConv(),
    WinogradConv(),
    PooledWinogradConv(),
    SeparableConv(),
    LocalConv(),
    RegisterConv(),
    GemmWinogradConv(),
    PlainConv(),
    TiledGemm(),
    LocalGemm(),
    RegisterGemm(),
    PlainGemm(),
    ElementwiseKernel(),
    PoolKernel(),
    ReduceKernel(),
    TeamReduce(),
    NormalizeKernel(),
    TeamNormalize(),
    ScanKernel(),
    ScatterKernel(),
    TopKKernel(),
)
