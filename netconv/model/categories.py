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
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor Cast CastLike Ceil Cos Cosh Div Equal Erf Exp Floor Greater GreaterOrEqual IsInf IsNaN Less "
    "LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow Reciprocal Round Shrink Sign Sin Sinh Sqrt Sub Sum Tan "
    "Where Xor"
)

LINEAR = _names("Conv ConvTranspose Gemm MatMul")

# Their kernels can do elementwise work on each result before they store it.
GROUP_HEADS = LINEAR | ELEMENTWISE | _names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
