"""The corpus, the model and the meters of the `train` command."""

import itertools
import os

import pytest
import torch
import torch.nn.functional as F

import te_norms as te
from te_norms.cli.train import batches, corpus, loop, meters
from te_norms.cli.train.mixture import imbalance
from te_norms.cli.train.model import LanguageModel
from te_norms.cli.train.ranks import Ranks
from te_norms.cli.train.settings import PRESETS

CPU = torch.device("cpu")
SIZE = PRESETS["tiny"]._replace(batch=4, context=15, steps=50)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def test_a_folder_gives_its_visible_text_in_order(tmp_path):
    write(tmp_path, {"b": b"two", "a.md": b"one", "c/d": b"three", ".git/e": b"hidden", "f.png": b"\x89\0"})
    assert corpus.read_corpus(tmp_path).text() == b"one\ntwo\nthree"


@pytest.mark.skipif(os.name != "posix", reason="makes links and a pipe")
def test_every_path_that_is_left_out_is_noted_with_its_cause(tmp_path, monkeypatch):
    texts = {name: "text".encode(name) for name in ("utf-8", "utf-16", "utf-16-be", "utf-32")}
    write(tmp_path, texts | {".hidden": b"no", ".git/a": b"no", "empty": b"", "locked/a": b"no", "sub/a": b"more"})
    (tmp_path / "linked").symlink_to("sub")
    (tmp_path / "broken").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")

    def scandir(path, scandir=os.scandir):  # root could read a folder whatever its mode
        if os.path.basename(path) == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    found = corpus.read_corpus(tmp_path)
    causes = {os.path.basename(path): remark for remark, paths in found.notes.items() for path in paths}
    expected = dict.fromkeys(("utf-16", "utf-16-be", "utf-32"), "saved as UTF-8") | {
        ".hidden": "hidden", ".git": "hidden", "empty": "empty", "locked": "Permission denied",
        "linked": "a link to a folder", "broken": "a broken link", "pipe": "not a regular file",
    }  # fmt: skip
    assert found.text() == b"text\nmore" and causes.keys() == expected.keys()
    assert all("left out" in causes[name] and cause in causes[name] for name, cause in expected.items())


@pytest.mark.parametrize("saved", ["\ufeffdéjà\nvu\n", "déjà\r\nvu\r\n", "\ufeffdéjà\r\nvu\r\n"])
def test_a_file_saved_on_windows_gives_the_clean_text(tmp_path, saved):
    write(tmp_path, {"a": saved.encode()})
    found = corpus.read_corpus(tmp_path / "a")
    assert found.text() == "déjà\nvu\n".encode() and not found.notes


def test_another_encoding_is_used_as_bytes_and_noted(tmp_path):
    write(tmp_path, {"a": "déjà".encode("latin-1")})
    found = corpus.read_corpus(tmp_path)
    assert found.text() == "déjà".encode("latin-1")
    assert found.note_lines() == [f"not UTF-8, so used as raw bytes: {tmp_path / 'a'}"]


def test_the_default_corpus_is_the_standard_library_alone(tmp_path, monkeypatch):
    assert b"class JSONDecoder" in corpus.read_corpus(None).text()
    write(tmp_path, {"os.py": b"library", "LICENSE.txt": b"no", "site-packages/a.py": b"no", "test/b.py": b"no"})
    monkeypatch.setattr(corpus.sysconfig, "get_path", lambda _: str(tmp_path))
    assert corpus.read_corpus(None).text() == b"library"


@pytest.mark.parametrize(("passages", "held"), [(2, 1), (19, 1), (64, 3)])
def test_held_out_text_is_never_trained_on(passages, held):
    sequences = passages * SIZE.batch
    training, held_out = batches.split(b"".join(bytes([n]) * 16 for n in range(sequences)) + b"rest", SIZE)
    assert held_out.shape == (held, 4, 16)
    assert sorted(torch.cat((training, held_out.flatten(0, 1))).tolist()) == [[n] * 16 for n in range(sequences)]


def order_of(sequences, seed, steps):
    order = batches.batch_order(sequences, SIZE.batch, seed, Ranks(CPU), steps.start)
    return torch.stack(list(itertools.islice(order, len(steps))))


@pytest.mark.parametrize("sequences", [5, 90, 10_000])
@pytest.mark.parametrize("first", [0, 3, 1024, 2000])
def test_the_order_is_that_of_released_checkpoints_from_any_step(sequences, first):
    generator = torch.Generator().manual_seed(7)
    passes = torch.cat([torch.randperm(sequences, generator=generator) for _ in range(10_400 // sequences + 1)])
    assert torch.equal(order_of(sequences, 7, range(first, 2600)), passes[:10_400].view(2600, 4)[first:])


def test_a_pass_sees_each_sequence_once():
    order = order_of(90, 0, range(50))
    assert order.shape == (50, 4)
    assert [sorted(seen) for seen in order.flatten()[:180].view(2, 90).tolist()] == [list(range(90))] * 2
    assert not torch.equal(order, order_of(90, 1, range(50)))


def test_the_learning_rate_rises_then_falls_to_near_zero():
    rates = [SIZE._replace(lr=1.0).learning_rate(step) for step in range(50)]
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0] + [left / 46 for left in range(45, 0, -1)])


def test_the_small_preset_has_over_20m_parameters():
    model = LanguageModel(PRESETS["small"], torch.device("meta"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 21_500_928


def plain_mlp(x, fc1_weight, fc2_weight):
    gate, up = (x @ fc1_weight.T).chunk(2, -1)
    return (F.silu(gate) * up) @ fc2_weight.T


def plain_mixture(block, x, chosen):
    weights = block.router(x).softmax(-1) * F.one_hot(chosen, block.experts.num_experts).sum(-2)
    each = [plain_mlp(x, *pair) for pair in zip(block.experts.fc1_weight, block.experts.fc2_weight, strict=True)]
    return (torch.stack(each, -1) * weights[:, :, None]).sum(-1)


def plain_llama(model, tokens, chosen=None):
    def norm(x, weight):
        return F.rms_norm(x, weight.shape, 1 + weight, 1e-5)

    def rotate(x):
        angles = torch.outer(torch.arange(SIZE.context), 10_000 ** -(torch.arange(16) / 16))
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    h = model.embedding(tokens)
    for block in model.blocks:
        attention = block.self_attention
        qkv = norm(h, attention.layernorm_qkv.layer_norm_weight) @ attention.layernorm_qkv.weight.T
        q, k, v = (part.unflatten(-1, (SIZE.heads, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        h = h + attended.transpose(1, 2).flatten(2) @ attention.proj.weight.T
        if chosen:
            h = h + plain_mixture(block, norm(h, block.norm.weight), chosen[block.router])
        else:
            mlp = block.layernorm_mlp
            h = h + plain_mlp(norm(h, mlp.layer_norm_weight), mlp.fc1_weight, mlp.fc2_weight)
    return model.head(norm(h, model.norm.weight))


@pytest.mark.parametrize(("experts", "top_k"), [(0, 0), (4, 2), (3, 1)])
def test_the_model_is_a_llama(experts, top_k):
    model, sequences = LanguageModel(SIZE._replace(experts=experts, top_k=top_k), CPU), torch.randint(256, (4, 16))
    chosen = {}  # the reference follows these, since rounding may turn a close choice

    def note_choices(router, _, scores):
        assert scores.dtype == torch.float32
        chosen.setdefault(router, scores.topk(top_k).indices)

    for block in model.blocks if experts else ():
        block.router.register_forward_hook(note_choices)
    loss, parameters = model(sequences)[0], list(model.parameters())
    expected = F.cross_entropy(plain_llama(model, sequences[:, :-1], chosen).transpose(1, 2), sequences[:, 1:])
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    for ours, theirs in zip(*(torch.autograd.grad(value, parameters) for value in (loss, expected)), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_imbalance_is_taken_in_each_sequence_and_favours_idle_experts():
    probabilities = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]])

    def of(*sequences):
        rows = probabilities[torch.tensor(sequences)].requires_grad_()
        loss = imbalance(rows, rows.topk(2).indices)
        return loss.item(), torch.autograd.grad(loss, rows)[0][0, 0].tolist()

    assert of([0, 1]) == (pytest.approx(1), [0.5] * 4)
    assert of([0, 0]) == (pytest.approx(1.4), [1, 1, 0, 0])
    assert of([0, 0], [1, 1])[0] == pytest.approx(1.4)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "delayed", "current", "rowwise", "blockwise", "mxfp8"])
def test_a_step_of_a_mixture_does_not_wait_for_the_device(recipe, default_device):
    model = LanguageModel(PRESETS["small-moe"], default_device)
    te.set_recipe(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randint(256, (4, 129), device=default_device)
    losses = [loop.take_step(model, optimizer, batch, 1e-4) for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [loop.take_step(model, optimizer, batch, 1e-4) for _ in range(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < losses[0]


def test_the_rate_leaves_out_warm_up_and_saves(monkeypatch):
    now = 0.0
    monkeypatch.setattr(meters.time, "perf_counter", lambda: now)
    timer = meters.StepTimer(range(5, 25), CPU)
    for step in range(5, 25):
        timer.begin(step)
        now += 100 if step < 15 else 2
        with timer.paused():
            now += 7
    assert timer.rate(64) == 32
    assert meters.StepTimer(range(10), CPU).rate(64) is None
