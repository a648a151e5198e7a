"""What the parallel code asks of a module that has no process group."""

import pytest
import torch

import te_norms as te


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (te.Linear, {"parallel_mode": "diagonal"}, ValueError, "parallel_mode"),
        (te.Linear, {"parallel_mode": "column", "tp_size": 5}, ValueError, "out_features is 12"),
        (te.Linear, {"parallel_mode": "row", "tp_size": 3}, ValueError, "in_features is 8"),
        (te.Linear, {"parallel_mode": "column", "tp_size": 4, "parameters_split": ("a", "b")}, ValueError, "a_weight"),
        (te.Linear, {"tp_size": 0}, ValueError, "tp_size"),
        (te.Linear, {"tp_group": [0, 1]}, TypeError, "tp_group"),
        (te.Linear, {"tp_size": 2, "sequence_parallel": True}, ValueError, "needs a parallel_mode"),
        (te.LayerNormLinear, {"parallel_mode": "row"}, NotImplementedError, "row"),
        (te.LayerNormLinear, {"return_layernorm_output_gathered": True}, ValueError, "needs return_layernorm_output"),
        (te.LayerNormMLP, {"set_parallel_mode": True, "tp_size": 5}, ValueError, "ffn_hidden_size is 12"),
        (te.LayerNormMLP, {"parallel_mode": "column"}, TypeError, "parallel_mode"),
    ],
)
def test_bad_parallel_arguments_are_named(cls, options, error, message):
    with pytest.raises(error, match=message):
        cls(8, 12, device="cpu", **options)


def test_one_rank_needs_no_group():
    mlp = te.LayerNormMLP(8, 12, set_parallel_mode=True, sequence_parallel=True, device="cpu")
    mlp.set_tensor_parallel_group(None)
    assert mlp(torch.randn(3, 8)).shape == (3, 8) and not mlp.sequence_parallel


def test_a_refused_assignment_leaves_the_module_as_it_was():
    mlp = te.LayerNormMLP(8, 12, device="cpu")
    with pytest.raises(ValueError, match="eps"):
        mlp.eps = -1.0
    assert mlp.eps == 1e-5


def test_split_weights_get_their_delayed_gradients_under_no_grad():
    linear = te.Linear(8, 12, parameters_split=("a", "b"), delay_wgrad_compute=True, device="cpu")
    x = torch.randn(3, 8)
    linear(x).sum().backward()
    with torch.no_grad():
        linear.backward_dw()
    torch.testing.assert_close(linear.b_weight.grad, x.sum(0).expand(6, 8))
