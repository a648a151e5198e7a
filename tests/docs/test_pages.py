"""Runs every Python block of the README and docs/, and follows every link.

A page's blocks run in order, in one namespace and an empty folder. A `text` block right after one is what it prints.
A name that `HUB_NAME` matches opens a tiny Llama, and nothing is downloaded. A block's first line can ask for more:

    # Needs a GPU       it is left out without one
    # Needs torchrun    it runs as the only rank
"""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"accelerate", "compressed_tensors", "lightning", "peft", "safetensors", "transformers"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
HUB_NAME = re.compile(r"""["']((?:HuggingFaceTB|Qwen|RedHatAI|meta-llama)/[\w.-]+)["']""")


def _text(page):
    return page.read_text(encoding="utf-8")


def _each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def _imported(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def _save_tiny_model(folder):
    """transformers looks for a folder of a model's name before it asks the hub."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    symbols = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)


@pytest.fixture
def join_one_rank(monkeypatch):
    def join():
        if not dist.is_initialized():
            for name, value in {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}.items():
                monkeypatch.setenv(name, value)
            backend = "nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    yield join
    if dist.is_initialized():
        dist.destroy_process_group()


@_each([page for page in PAGES if "```python" in _text(page)])
def test_the_examples_run(page, tmp_path, monkeypatch, capsys, join_one_rank):
    text = _text(page)
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "a Python block is indented, or not closed"
    code = "".join(example[1] for example in examples)
    for package in sorted(OPTIONAL.intersection(_imported(code))):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    if "pretrained" in code or HUB_NAME.search(code):
        monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    for name in set(HUB_NAME.findall(code)):
        _save_tiny_model(tmp_path / name)

    names = {"__name__": "__main__"}
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would need a C++ compiler, and a minute
        for example in examples:
            block, shown = example.groups()
            if block.startswith("# Needs a GPU") and not torch.cuda.is_available():
                continue
            if block.startswith("# Needs torchrun"):
                join_one_rank()
            capsys.readouterr()
            lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback points into the page
            exec(compile(lines_above + block, str(page), "exec"), names)
            assert shown is None or capsys.readouterr().out == shown

    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    gradients = [
        parameter.grad for module in modules for parameter in module.parameters() if parameter.grad is not None
    ]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients or ".backward()" not in code or "zero_grad" in code


def _anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", _text(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", _text(page)))
    return [target for target in targets if "://" not in target]


@_each(PAGES)
def test_the_links_resolve(page):
    broken = []
    for link in _links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(_links(PAGES[0]))
