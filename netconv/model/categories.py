"""Families of operators, as the passes and the runtime both see them."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They describe their input anew, and write nothing.
VIEWS = _names("Dropout Expand Flatten Identity Reshape Slice Split Squeeze Transpose Unsqueeze")

ACTIVATIONS = _names(
    "Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Sigmoid Softplus Softsign Swish "
    "Tanh ThresholdedRelu"
)

# Each output element depends on one element of each input.
ELEMENTWISE = ACTIVATIONS | _names(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor Cast CastLike Ceil Cos Cosh Div Equal Erf Exp Expm1 Floor Greater GreaterOrEqual IsInf IsNaN Less "
    "LessOrEqual Log Log1p Max Mean Min Mod Mul Neg Not Or Pow Reciprocal Round Shrink Sign Sin Sinh Sqrt Sub Sum Tan "
    "Where Xor"
)

LINEAR = _names("Conv ConvTranspose Gemm MatMul")

REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)

POOLS = _names("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool")

NORMALIZATIONS = _names("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")

# Their kernels can do elementwise work on each result before they store it.
GROUP_HEADS = LINEAR | ELEMENTWISE | REDUCTIONS | POOLS | NORMALIZATIONS | _names("LogSoftmax Resize Softmax")

# The most tensors that the rest of a group may read: a kernel's arguments must fit in 1,024 bytes.
MOST_FUSED_OPERANDS = 8

# onnx.reference is slow on these, and wrong on some of their options. So they run on the device even
# where their inputs are constant.
NEVER_ON_HOST = POOLS | _names("Conv ConvInteger ConvTranspose GRU GridSample LRN LSTM QLinearConv RNN Resize")

SEQUENCES = _names(
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SplitToSequence"
)

LOOPS = _names("Loop Scan SequenceMap")

# The size of their output depends on the values of their input.
DATA_SHAPED = _names("Compress NonMaxSuppression NonZero Unique")
