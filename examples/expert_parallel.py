"""Expert parallelism: each rank holds some of the experts, and tokens travel to them.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist

import te_norms as te


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and takes `received[r]` from it. Their gradients go back the same way."""

    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.way_back = received, sent
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.way_back), None, None


def across_ranks(experts, x, top_k_index, top_k_weights):
    """`experts(x, top_k_index, top_k_weights)`, where the indices run over the experts of every rank, in rank order."""
    ranks, held = dist.get_world_size(), experts.num_experts
    counts = torch.bincount(top_k_index.flatten(), minlength=ranks * held)
    arriving = torch.empty_like(counts)  # from each rank, for each expert here
    dist.all_to_all_single(arriving, counts)
    sent, received = torch.stack((counts, arriving)).view(2, ranks, held).sum(2).tolist()  # waits for the device

    rows, row_id_map = te.moe_permute(x, top_k_index, -1, map_type="index")  # by expert, and so by rank
    rows = AllToAll.apply(rows, sent, received)
    # They arrive sorted by sender. Given each row's expert, `Experts` sorts them as it casts.
    expert = torch.repeat_interleave(arriving, output_size=len(rows))[:, None] % held
    rows = experts(rows, expert, rows.new_ones(expert.shape))  # even with no rows: every rank must join the backward
    rows = AllToAll.apply(rows, received, sent)
    return te.moe_unpermute(rows, row_id_map, top_k_weights, map_type="index")


def train(device, steps=20):
    torch.manual_seed(0)  # every rank has the same router
    router = torch.nn.Linear(64, 4 * dist.get_world_size(), device=device)
    router = torch.nn.parallel.DistributedDataParallel(router)
    torch.manual_seed(1 + dist.get_rank())  # but its own experts and tokens
    experts = te.Experts(4, 64, 128, device=device)
    te.set_recipe(experts, "current")
    x = torch.randn(32, 64, device=device)

    optimizer, losses = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=1e-2), []
    for _ in range(steps):
        weights, index = router(x).softmax(-1).topk(2)
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = torch.nn.functional.mse_loss(across_ranks(experts, x, index, weights), x.sin())
        optimizer.zero_grad()
        loss.backward()
        for parameter in experts.parameters():  # theirs is a sum over the ranks' losses, and DDP's is a mean
            parameter.grad /= dist.get_world_size()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    first, *_, last = train("cuda" if on_gpus else "cpu")
    print(f"rank {dist.get_rank()}: the loss fell from {first:.3f} to {last:.3f}")
    dist.destroy_process_group()
