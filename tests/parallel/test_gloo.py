"""Two and four ranks on the CPU, over gloo on the loopback interface."""

import importlib.util

import pytest

from tests.parallel.launch import assert_passed, run_once

RECIPES = ("none", "delayed", "current", "rowwise", "blockwise", "mxfp8")
ON_THE_KERNELS = [
    "tensor_parallel.styles_on_the_kernels-delayed",
    "scaling_state.the_update_kernel_reads_its_own_rows",
    "dtensor_norms.kernels_read_the_result_of_an_asynchronous_collective",
]
STORED = ("fsdp_matches_one_process", "fsdp_gathers_half_the_bytes", "fsdp_with_master_weights")
TWO_RANKS = [
    *(f"data_parallel.{kind}-{recipe}" for kind in ("ddp", "fsdp") for recipe in RECIPES),
    "data_parallel.fsdp_around_a_compiled_layer",
    "data_parallel.fsdp_holds_no_weight_until_backward",
    "data_parallel.fsdp_with_recompute_and_mixed_precision",
    "data_parallel.fsdp_returns_a_bias_that_outlives_the_forward",
    *(f"data_parallel.amax_is_reduced_though_a_rank_skips_a_layer-{binding}" for binding in ("bound", "autocast")),
    *(f"scaling_state.a_copy_on_one_rank_shifts_nothing-{binding}" for binding in ("bound", "autocast")),
    "scaling_state.a_model_built_on_one_rank_shifts_no_bound_model",
    *(f"scaling_state.scales_agree_without_a_start-{way}" for way in ("bypass", "open_autocast", "nested_group")),
    "scaling_state.uneven_microbatches_in_one_autocast_do_not_communicate",
    "scaling_state.other_shapes_are_refused",
    *(f"data_parallel.checkpoint_resumes_and_loads_in_one_process-{kind}" for kind in ("fsdp", "tp")),
    *(f"tensor_parallel.styles-{recipe}{sequence}" for sequence in ("", "-1") for recipe in RECIPES),
    "tensor_parallel.styles-none-0",
    *(f"tensor_parallel.styles_on_hoppers_gemms-{recipe}" for recipe in ("current", "mxfp8")),
    *(f"tensor_parallel.compiled-{case}" for case in ("none", "delayed-1", "mxfp8-1")),
    "tensor_parallel.full_state_dict_equals_one_process",
    "tensor_parallel.gathered_operands_have_the_bytes_of_one_process",
    "tensor_parallel.the_forward_gathers_fp8",
    "tensor_parallel.a_nan_on_one_rank_stays_visible",
    "tensor_parallel.every_option_matches_one_process",
    "tensor_parallel.an_empty_batch_gives_zero_gradients",
    "tensor_parallel.cached_weights_and_quantized_inputs",
    "tensor_parallel.bad_plans_are_refused",
    *(f"te_arguments.modules_match_one_process-{recipe}" for recipe in ("none", "rowwise")),
    "te_arguments.split_parameters_are_sharded_each",
    "te_arguments.a_gathered_norm_output_sums_its_gradients",
    "te_arguments.main_grad_takes_the_weight_gradients",
    "te_arguments.the_group_may_come_later",
    "layers.te_arguments_match_one_process",
    "layers.styles_match_one_process",
    "layers.a_path_is_dropped_on_every_rank_or_none",
    "layers.fsdp_matches_one_process",
    *(f"experts.data_parallel-{kind}-{recipe}" for kind in ("ddp", "fsdp", "meta") for recipe in RECIPES[:3]),
    "experts.fsdp_sees_a_result_that_is_changed_in_place",
    "experts.reset_parameters_fills_every_shard",
    "experts.experts_from_meta_differ_between_ranks",
    *(f"experts.expert_parallel-{recipe}" for recipe in RECIPES[:3]),
    "experts.the_example_trains",
    *(f"stored.{check}-{recipe}" for check in STORED for recipe in ("current", "rowwise", "blockwise")),
    *(f"stored.checkpoints_keep_the_codes-{kind}" for kind in ("whole", "fsdp")),
    "stored.ddp_gives_every_rank_the_first_ones_weights",
    "stored.collectives_broadcast_or_refuse",
    "stored.quantizing_comes_before_sharding",
    *(["stored.fsdp_with_lora"] if importlib.util.find_spec("peft") else []),
    *(f"dtensor_norms.modules_stay_sharded_over_tokens-{mode}" for mode in ("eager", "compiled")),
    "dtensor_norms.functions_take_any_placement",
    "dtensor_norms.mixed_arguments_are_refused",
    "dtensor_norms.no_dtensor_reaches_a_kernel",
    *(ON_THE_KERNELS if importlib.util.find_spec("triton") else ()),
    "scaling_state.a_shifted_model_is_refused_under_autocast",  # last, since it leaves the ranks' positions apart
]
FOUR_RANKS = [
    "data_parallel.fsdp_with_tp-none",
    *(f"data_parallel.fsdp_with_tp-{recipe}-sequence" for recipe in RECIPES),
    "tensor_parallel.styles-none-1",
    "tensor_parallel.three_ranks_pair_the_gated_halves",
]


@pytest.mark.parametrize("check", TWO_RANKS)
def test_two_ranks(tmp_path_factory, check):
    assert_passed(run_once(tmp_path_factory, "two", 2, TWO_RANKS), 2, check)


@pytest.mark.parametrize("check", FOUR_RANKS)
def test_four_ranks(tmp_path_factory, check):
    assert_passed(run_once(tmp_path_factory, "four", 4, FOUR_RANKS), 4, check)
