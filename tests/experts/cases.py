"""What is compared with Transformer Engine: `python -m tests.experts.cases FILE` records its results.

That needs a Hopper GPU, and `NVIDIA_TF32_OVERRIDE=0`, without which its fp32 GEMMs round to TF32.
"""

import contextlib
import sys
import traceback

import torch

from tests.attention.mixes import RECIPES, errors

COUNTS = (48, 0, 144, 16)  # Transformer Engine needs multiples of 16
GROUPS, ROWS, INPUTS, OUTPUTS = len(COUNTS), sum(COUNTS), 64, 48
TOKENS, EXPERTS, CHOICES = 37, 8, 3
# Each layer's form, and the constructor's arguments.
LAYERS = {
    "module": ("module", {}),
    "no bias": ("module", {"bias": False}),
    "return_bias": ("module", {"return_bias": True}),
    "op": ("op", {}),
    "scale_bias": ("sequential", {"scale_bias": True}),
}
PERMUTATIONS = ("mask", "mask, merging probs", "mask, permuted probs", "index, merging probs")


def drawn_inputs():
    """All exact in bf16. The groups differ in magnitude, so that one's delayed scale would not do for another."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def by_group(*factors):
        return torch.tensor(factors).repeat_interleave(torch.tensor(COUNTS))[:, None]

    values = {
        "x": normal(ROWS, INPUTS) * by_group(0.5, 1, 1, 2),
        "dy": normal(ROWS, OUTPUTS) * by_group(0.5, 1, 2, 1),
        "weight": normal(GROUPS, OUTPUTS, INPUTS) * INPUTS**-0.5,
        "bias": normal(GROUPS, OUTPUTS),
        "scales": normal(ROWS).sigmoid(),
        "probs": normal(TOKENS, EXPERTS).softmax(1),
    }
    index = normal(TOKENS, EXPERTS - 1).topk(CHOICES).indices + 1  # none chooses the first expert
    return {name: value.bfloat16() for name, value in values.items()} | {"index": index.int()}


def build(package, name, device, dtype):
    form, options = LAYERS[name]
    if form == "module":
        return package.GroupedLinear(GROUPS, INPUTS, OUTPUTS, params_dtype=dtype, device=device, **options)
    op = package.ops.GroupedLinear(GROUPS, INPUTS, OUTPUTS, dtype=dtype, device=device, **options)
    return op if form == "op" else package.ops.Sequential(op)


def parameters_of(layer, kind):
    return [parameter for key, parameter in layer.named_parameters() if kind in key and parameter.numel()]


def results_of(package, name, layer, inputs, recipe=None):
    """One step's outputs and gradients, with those of the groups' parameters stacked."""
    weight, (form, options) = next(layer.parameters()), LAYERS[name]
    x, dy, scales = (inputs[key].to(weight, copy=True) for key in ("x", "dy", "scales"))
    leaves = {"x": x.requires_grad_()} | ({"scales": scales.requires_grad_()} if "scale_bias" in options else {})
    counts = list(COUNTS) if form == "module" else torch.tensor(COUNTS, device=x.device)
    layer.zero_grad()
    with contextlib.nullcontext() if recipe is None else package.autocast(recipe=recipe):
        y = layer(x, counts, *list(leaves.values())[1:])
    outputs = {"y": y[0], "returned bias": torch.stack(y[1])} if "return_bias" in options else {"y": y}
    torch.autograd.backward(list(outputs.values()), [dy[: len(output)].clone() for output in outputs.values()])
    results = outputs | {key: leaf.grad for key, leaf in leaves.items()}
    for kind in ("weight", "bias"):
        if parameters := parameters_of(layer, kind):
            results[kind] = torch.stack([parameter.grad for parameter in parameters])
    return {key: value.detach().cpu() for key, value in results.items()}


def permutation_results(package, name, inputs, device):
    """In fp32, there and back. The rows change on the way, as experts would change them."""
    x, probs = (inputs[key][:TOKENS].to(device, torch.float32).requires_grad_() for key in ("x", "probs"))
    index, rows_out = inputs["index"].to(device), TOKENS * CHOICES
    mask = torch.zeros(TOKENS, EXPERTS, dtype=torch.int32, device=device).scatter_(1, index.long(), 1)
    factors, results = inputs["x"][-rows_out:].to(device, torch.float32), {}
    if name == "index, merging probs":
        rows, row_id_map = package.moe_permute(x, index, rows_out, map_type="index")
        results["row_id_map"] = row_id_map  # of a mask's map, Transformer Engine leaves parts unwritten
        y = package.moe_unpermute(rows * factors, row_id_map, probs.gather(1, index.long()), map_type="index")
    elif name == "mask, permuted probs":
        rows, results["permuted probs"], row_id_map = package.moe_permute_with_probs(x, probs, mask, rows_out)
        y = package.moe_unpermute(rows * factors * results["permuted probs"][:, None], row_id_map, None, x.shape)
    else:
        rows, row_id_map = package.moe_permute(x, mask, rows_out)
        y = package.moe_unpermute(rows * factors, row_id_map, None if name == "mask" else probs, x.shape)
    y.backward(inputs["x"][TOKENS : 2 * TOKENS].to(y))
    results |= {"rows": rows, "y": y, "x": x.grad} | ({} if name == "mask" else {"probs": probs.grad})
    return {key: value.detach().cpu() for key, value in results.items()}


def _record_layer(package, name, recipe_name, recipe, inputs, device, recorded):
    layer = build(package, name, device, torch.float32 if recipe_name == "fp32" else torch.bfloat16)
    for kind in ("weight", "bias"):
        for parameter, values in zip(parameters_of(layer, kind), inputs[kind], strict=False):
            parameter.detach().copy_(values)
    for _ in range(3 if recipe_name == "delayed" else 1):
        results = results_of(package, name, layer, inputs, recipe)
    if recipe_name == "fp32":
        recorded["fp32"] = results
    else:
        recorded["errors"][recipe_name] = errors(results, recorded["fp32"])
    if recipe_name == "delayed":
        recorded["state_dict"] = {key: value.cpu().clone() for key, value in layer.state_dict().items()}


def record(package, recipes, device, path):
    """Saves after each case, and returns the names of those that failed."""
    inputs, failed = drawn_inputs(), []
    recorded = {"inputs": inputs, "permutations": {}, "layers": {name: {"errors": {}} for name in LAYERS}}

    @contextlib.contextmanager
    def attempting(case):
        try:
            yield
        except Exception:
            failed.append(case)
            print(f"{case} failed: {traceback.format_exc(-4)}", file=sys.stderr)
        torch.save(recorded, path)

    for name in PERMUTATIONS:
        with attempting(name):
            recorded["permutations"][name] = permutation_results(package, name, inputs, device)
    for name in LAYERS:
        for recipe_name, make in {"fp32": lambda _: None, **RECIPES}.items():
            with attempting(f"{name}, {recipe_name}"):
                _record_layer(package, name, recipe_name, make(recipes), inputs, device, recorded["layers"][name])
    return failed


if __name__ == "__main__":
    import transformer_engine.pytorch
    from transformer_engine.common import recipe

    failures = record(transformer_engine.pytorch, recipe, "cuda", sys.argv[1])
    sys.exit(f"not recorded: {'; '.join(failures)}" if failures else 0)
