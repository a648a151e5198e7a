"""The activation ops. A gated one splits the last dimension into a first half `a` and a second half `b`."""

from typing import Any, ClassVar

from torch import Tensor

from te_norms.activations.functional import activation
from te_norms.activations.types import activation_named
from te_norms.modules.base import compute_dtype
from te_norms.modules.fusible.basic import Op, dense
from te_norms.quantization.quantizers import Quantizer
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_float_tensor, refuse_unless_default

_UNSUPPORTED: dict[str, object] = {"cache_quantized_input": False, "glu_interleave_size": None}


class ActivationOp(Op):
    _name: ClassVar[str]

    def __init__(self, **unsupported: object) -> None:
        super().__init__()
        refuse_unless_default(type(self).__name__, unsupported, _UNSUPPORTED)

    def _arguments(self) -> dict[str, float]:
        return {}

    def forward(
        self, input: Tensor | QuantizedTensor, *, bias: Tensor | None = None, quantizer: Quantizer | None = None
    ) -> Any:
        x = dense(input)
        check_float_tensor("input", x)
        return activation(
            x,
            self._name,
            bias=bias,
            quantizer=quantizer,
            activation_params=self._arguments(),
            out_dtype=compute_dtype(x),
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self._arguments().items())


class GELU(ActivationOp):
    """GELU in its tanh form."""

    _name = "gelu"


class GEGLU(ActivationOp):
    """`GELU(a) * b`."""

    _name = "geglu"


class QGELU(ActivationOp):
    """`x * sigmoid(1.702 * x)`."""

    _name = "qgelu"


class QGEGLU(ActivationOp):
    """`QGELU(a) * b`."""

    _name = "qgeglu"


class ReLU(ActivationOp):
    """`max(x, 0)`."""

    _name = "relu"


class ReGLU(ActivationOp):
    """`ReLU(a) * b`."""

    _name = "reglu"


class SReLU(ActivationOp):
    """`max(x, 0)²`."""

    _name = "srelu"


class SReGLU(ActivationOp):
    """`SReLU(a) * b`."""

    _name = "sreglu"


class SiLU(ActivationOp):
    """`x * sigmoid(x)`."""

    _name = "silu"


class SwiGLU(ActivationOp):
    """`SiLU(a) * b`."""

    _name = "swiglu"


class GLU(ActivationOp):
    """`sigmoid(a) * b`."""

    _name = "glu"


class ClampedSwiGLU(ActivationOp):
    """`a * sigmoid(alpha * a) * (b + glu_linear_offset)`, with `a` at most `limit` and `b` within `±limit`."""

    _name = "clamped_swiglu"

    def __init__(
        self, *, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0, **unsupported: object
    ) -> None:
        super().__init__(**unsupported)
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset
        activation_named(self._name, self._arguments())

    def _arguments(self) -> dict[str, float]:
        return {"limit": self.limit, "alpha": self.alpha, "glu_linear_offset": self.glu_linear_offset}
