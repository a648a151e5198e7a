import pytest
import torch

import te_norms as te
from te_norms.cli import main
from te_norms.modules.tools.checkpoints.files import Files
from tests.checkpoints.models import FORMATS, Q, bytes_in, rewrite, tensors_in, tiny, transformers


@pytest.fixture
def source(tmp_path):
    tiny("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "tokenizer.json").write_text("words")
    return tmp_path / "source"


@pytest.mark.parametrize("format", FORMATS)
def test_it_writes_what_the_function_does(format, source, tmp_path, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    te.convert(model, skip="o_proj")
    te.export(model, tmp_path / "function", format)
    assert main(["export", str(source), str(tmp_path / "command"), "--format", format, "--skip", "o_proj"]) == 0
    assert f"format {format}, 36 weights in FP8" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "command"), str(tmp_path / "again")]) == 0
    assert bytes_in(tmp_path / "function") == bytes_in(tmp_path / "command") == bytes_in(tmp_path / "again")


def test_it_writes_shards_before_it_has_read_everything(source, tmp_path, monkeypatch):
    read, written = Files.read, {}

    def watched(self, name):
        written[name] = len(list(tmp_path.glob(".out.*/*/*.part")))
        return read(self, name)

    monkeypatch.setattr(Files, "read", watched)
    assert main(["export", str(source), str(tmp_path / "out"), "--max-shard-size", "40000"]) == 0
    assert written[Q] == 0 and max(written.values()) >= len(list((tmp_path / "out").glob("*.safetensors"))) - 1 > 5


def test_errors_are_one_line(source, tmp_path, capsys):
    def fails(cause, *arguments):
        capsys.readouterr()
        assert main(["export", *map(str, arguments)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("te-norms export: error: ") and cause in line

    out = tmp_path / "out"
    fails("overwrites nothing", source, source)
    fails("no folder", tmp_path / "absent", out)
    fails("has no config.json", tmp_path, out)
    fails("'attention' matches no module", source, out, "--skip", "attention")
    fails("max_shard_size", source, out, "--max-shard-size", "0")
    tensors = {name: t.clone() for name, t in tensors_in(source).items()}
    rewrite(source, tensors | {Q: tensors[Q] * torch.nan})
    fails(f"'{Q}' has values that are not finite", source, out)
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-1])
    fails("is truncated: it ends before 'model.norm.weight'", source, out)
    rewrite(source, tensors, model_type="unheard_of")
    fails("unheard_of", source, out)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
