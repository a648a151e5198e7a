"""The classes that need no probe. They go by name, so nothing is imported."""

from typing import Any, NamedTuple

from torch import nn

Path = tuple[str, ...]  # attribute names, from some module down
Flags = tuple[tuple[Path, Any], ...]  # what a forward read from its module when it was probed, with the values


class NormStyle(NamedTuple):
    """How a norm computes."""

    centered: bool
    eps: str | float = "eps"  # the attribute that holds it, or its fixed value
    weight_offset: float = 0.0
    casting_mode: str = "fp32"
    weight: str | None = "weight"  # the parameters' names
    bias: str | None = "bias"  # read only if `centered`
    widens: bool = False  # it returns the result of torch's own norm, which `torch.autocast` may run in fp32
    flags: Flags = ()


class Family(tuple):
    """Earlier releases pickled their description of a layer under this name. Loading probes the layer instead."""

    def __new__(cls, *fields: Any) -> "Family":
        return super().__new__(cls)


LAYER_NORM, RMS_NORM = NormStyle(True), NormStyle(False)
NORMS = {"torch.nn.modules.normalization.LayerNorm": LAYER_NORM, "torch.nn.modules.normalization.RMSNorm": RMS_NORM}
# Whether each class stores its weight as [in, out].
LINEARS = {"torch.nn.modules.linear.Linear": False, "transformers.pytorch_utils.Conv1D": True}

GATED = {"silu": "swiglu", "relu": "reglu", "gelu": "geglu", "gelu_exact": "geglu_exact", "qgelu": "qgeglu"}
GATED["srelu"] = "sreglu"
GELUS = {"none": "gelu_exact", "tanh": "gelu"}  # by torch's `approximate`
ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu_exact",
    "transformers.activations.GELUTanh": "gelu",
    "transformers.activations.NewGELUActivation": "gelu",
    "transformers.activations.FastGELUActivation": "gelu",
    "transformers.activations.AccurateGELUActivation": "gelu",
    "transformers.activations.QuickGELUActivation": "qgelu",
    "transformers.activations.ReLUSquaredActivation": "srelu",
}
REGISTERED: dict[type, type[nn.Module]] = {}


def register_class(cls: type[nn.Module], like: type[nn.Module]) -> None:
    """Has `convert` take `cls` to compute what `like` does, from attributes and children of the same names.

    It is for a class that `convert` cannot recognise, such as a linear layer, or a norm that calls a kernel of its own.
    The promise is not checked. It does not extend to subclasses.
    """
    for name, value in (("cls", cls), ("like", like)):
        if not (isinstance(value, type) and issubclass(value, nn.Module)):
            raise TypeError(f"{name} must be a subclass of nn.Module, got {value!r}")
    REGISTERED[cls] = REGISTERED.get(like, like)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
