"""`quantized_model_init`, which programs enter around their constructors whether or not it is switched on."""

import contextlib
from collections.abc import Iterator

from te_norms.quantization.recipes import Recipe, as_recipe


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | str | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Takes only `enabled=False`, under which the other arguments have no effect, as in Transformer Engine."""
    if enabled:
        raise NotImplementedError(
            "quantized_model_init and fp8_model_init do not support enabled=True: parameters stay in high precision. "
            "Pass enabled=False; the GEMMs still run in FP8 under a recipe"
        )
    if recipe is not None:
        as_recipe(recipe, runs=False)
    yield


fp8_model_init = quantized_model_init  # Transformer Engine's older name
