"""What both losses do with unusual values, shapes and arguments."""

import math

import pytest
import torch
import torch.nn.functional as F

from te_norms.losses.functional import REDUCTIONS, cross_entropy
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.testing.memory import GuardedMemory
from tests.losses.helpers import LOSSES, assert_near, head, plain, with_gradients

both = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
CPU = torch.device("cpu")


def assert_as_in_torch(loss, *tensors, **options):
    with GuardedMemory():
        actual = with_gradients(loss, *tensors, **options)
    assert actual[0].dtype == torch.float32
    expected = [each.float() for each in with_gradients(plain, *tensors, **options)]
    torch.testing.assert_close(list(actual), expected, equal_nan=True)


@both
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_all_targets_ignored(device, loss, reduction):
    x, weight, target, bias = head(device)
    assert_as_in_torch(loss, x, weight, torch.full_like(target, -100), bias, reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_empty_batch(device, reduction):
    _, weight, target, bias = head(device)
    x, target = weight.new_zeros(3, 0, 16).requires_grad_(), target.new_zeros(3, 0)
    for loss in (*LOSSES.values(), lambda *tensors, **rest: linear_cross_entropy(*tensors, recipe="current", **rest)):
        assert_as_in_torch(loss, x, weight, target, bias, reduction=reduction)


@both
def test_one_class_and_one_token_with_no_leading_dimension(device, loss):
    assert_as_in_torch(loss, *head(device, classes=1), label_smoothing=0.1)
    x, weight, target, bias = head(device)
    assert_as_in_torch(loss, x[0], weight, target[0], bias, reduction="none")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_non_finite_logits_act_as_in_torch(device, smoothing):
    logits, target = torch.randn(8, 4200, device=device), torch.tensor([4150] * 7 + [-100], device=device)
    logits[0, :4100] = -math.inf  # a whole step of the kernel
    logits[1, 4150] = logits[2] = -math.inf
    logits[3, 7], logits[4, 4199], logits[7, 1] = math.inf, math.nan, math.nan
    logits[5, 0] = torch.finfo(torch.float32).min
    options, results = {"reduction": "none", "label_smoothing": smoothing}, []
    for loss in (cross_entropy, F.cross_entropy):
        losses = loss(logits.requires_grad_(), target, **options)
        results.append((losses, *torch.autograd.grad(losses.sum(), logits)))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(("recipe", "z_loss"), [(None, 0.0), ("current", 1e-2)])
def test_a_bias_of_minus_infinity_masks_a_class(device, recipe, z_loss):
    x, weight, target, bias = head(device)
    bias.data[0], target = -math.inf, target.masked_fill(target == 0, 1)
    actual = with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=recipe, z_loss=z_loss)
    assert_near(actual, with_gradients(plain, x, weight, target, bias, z_loss=z_loss), 0.05 if recipe else 1e-5)
    assert not actual[2][0].any()


@pytest.mark.parametrize("recipe", [None, "current", "blockwise"])
def test_non_finite_values_stay_visible_in_a_head(default_device, recipe):
    x, weight, target, bias = head(default_device)
    overflowed = with_gradients(linear_cross_entropy, x, weight, target, bias, math.inf, recipe=recipe)
    x.data[1, 2] = math.nan
    for result in (*overflowed[1:], *with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=recipe)):
        assert not result.isfinite().all()


def test_shifted_logits_and_targets_are_left_unchanged(device):
    logits = torch.randn(2, 5, 33, device=device, dtype=torch.bfloat16, requires_grad=True)
    target, before = torch.randint(33, (2, 5), device=device), logits.detach().clone()
    results = []
    for view, labels in ((logits[:, :-1], target[:, 1:]), (logits[:, :-1].clone(), target[:, 1:].int())):
        losses = cross_entropy(view, labels, reduction="none")
        results.append((losses, *torch.autograd.grad(losses.sum(), logits)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(logits, before)


@both
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_and_a_result_changed_in_place(default_device, loss, reduction):
    x, weight, target, _ = head(default_device)
    result = loss(x, weight, target, reduction=reduction).mul_(2).sum()
    first = torch.autograd.grad(result * 4, (x, weight), retain_graph=True)
    second = torch.autograd.grad(result, (x, weight))
    torch.testing.assert_close(first, tuple(4 * each for each in second), rtol=0, atol=0)
    assert_near(second, with_gradients(plain, x, weight, target, None, 2.0, reduction=reduction)[1:], 1e-5)


@both
@pytest.mark.parametrize("wrong", [21, -1, 2**32 + 1])
def test_a_target_out_of_range_is_an_error_on_the_cpu(loss, wrong):
    x, weight, target, _ = head(CPU)
    target[2] = wrong
    with pytest.raises(IndexError, match=f"target {wrong} is out of bounds for 21 classes"):
        loss(x, weight, target)


MISUSE = [
    ({"reduction": "avg"}, ValueError, "reduction must be one of"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between"),
    ({"label_smoothing": None}, TypeError, "label_smoothing must be a number"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ({"softcap": torch.tensor(30.0)}, TypeError, "softcap must be a number"),
    ({"z_loss": math.nan}, ValueError, "z_loss must be finite"),
    ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
    ({"target": torch.zeros(6)}, TypeError, "class indices"),
    ({"target": [0] * 6}, TypeError, "target must be a plain tensor"),
    ({"target": torch.zeros(5, dtype=torch.long)}, ValueError, r"target has shape \(5,\).*needs \(6,\)"),
    ({"target": torch.zeros(6, dtype=torch.long, device="meta")}, ValueError, "target is on meta"),
    ({"x": torch.zeros(6, 16).double(), "weight": torch.zeros(21, 16).double()}, TypeError, "must be float32"),
]
HEAD_MISUSE = [
    ({"weight": torch.zeros(16, 21)}, ValueError, r"weight has shape \(16, 21\).*\(classes, 16\)"),
    ({"weight": torch.zeros(0, 16)}, ValueError, "at least one class"),
    ({"weight": torch.zeros(21, 16, device="meta")}, ValueError, "weight is on meta"),
    ({"bias": torch.zeros(16)}, ValueError, "bias has shape"),
    ({"recipe": "fp8"}, ValueError, "recipe must be one of"),
]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [(name, *case) for name in LOSSES for case in MISUSE] + [("linear_cross_entropy", *case) for case in HEAD_MISUSE],
)
def test_misuse(name, changes, error, message):
    with pytest.raises(error, match=message):
        LOSSES[name](**dict(zip(("x", "weight", "target"), head(CPU), strict=False)) | changes)


@both
def test_no_second_derivative(loss):
    x, weight, target, _ = head(CPU)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(x, weight, target), x, create_graph=True)


@both
def test_meta_tensors_give_shapes(loss):
    x, weight, target, bias = head(torch.device("meta"))
    shapes = [each.shape for each in with_gradients(loss, x, weight, target, bias)]
    assert shapes == [(), x.shape, weight.shape, bias.shape]
