"""The Python code of the manual runs. A test gives its page the names that it assumes."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from small_models import build, token_ids
from support import assert_near
from tokenizers import ByteLevelBPETokenizer

import qdelta
from qdelta import lm

DOCS = Path(__file__).parents[2] / "docs"
SELF_CONTAINED = ["reference/python.md", "how-to/serving.md", "how-to/contributing.md"]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.S | re.M)


def run(page, part=slice(None), **names):
    assert blocks(page)[part]
    for block in blocks(page)[part]:
        exec(compile(block, page, "exec"), names)
    return names


def inputs(tokens=70):
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, tokens, 2, 8), dim=-1)
    g, beta = torch.rand(2, 1, tokens, 2)
    return {"q": q, "k": k, "v": v, "g": -0.1 * g, "beta": beta}


@pytest.fixture(autouse=True)
def _leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    qdelta.unpatch_transformers()
    qdelta.unpatch_fla()


@pytest.fixture(autouse=True)
def _check_few_cases(monkeypatch):
    """test_check.py has the whole check of our own kernel."""
    for name in ("check", "assert_correct"):
        monkeypatch.setattr(qdelta, name, functools.partial(getattr(qdelta, name), cases=4))


def test_every_page_with_python_code_is_named_by_a_test():
    tests = ["test_docs_code.py", "test_tutorial.py", "test_your_own_kernel.py"]
    text = "".join(Path(__file__).with_name(test).read_text("utf-8") for test in tests)
    pages = [page.name for page in DOCS.glob("*/*.md") if blocks(page)]
    assert pages
    assert [page for page in pages if f'{page}"' not in text] == []


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_a_page_that_makes_its_own_inputs(page):
    names = run(page)
    if "test_kernel" in names:
        names["test_kernel"]()
    assert names["out"].any()


def test_training(tmp_path):
    given = inputs() | {"lam": torch.rand(1, 70, 2)}
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        names = run("how-to/training.md", group=None, **given)
    finally:
        torch.distributed.destroy_process_group()
    assert all(parameter.grad.any() for parameter in names["layer"].parameters())
    assert_near((names["out"], names["final_state"]), qdelta.forward(**given))


def test_other_rules():
    names = run("reference/other-rules.md")
    assert names["y"].shape == names["x"].shape
    assert names["state"].any()


def test_command_line():
    given = inputs()
    out, _ = qdelta.forward(**given, l2norm=True)
    run("reference/command-line.md", my_output=out, **given)
    assert_near(load_file("case.safetensors")["o"], out)


def test_the_code_for_onnx_runtime_is_part_of_an_example_that_runs():
    [code] = blocks("reference/c-library.md")
    example = (DOCS.parent / "examples" / "onnxruntime" / "in_a_session.py").read_text("utf-8")
    assert " ".join(code.split()) in " ".join(example.split())


def test_checker(capsys):
    def my_kernel(q, k, v, g, beta):
        return qdelta.forward(q, k, v, g=g, beta=beta)

    given = inputs()
    out, state = my_kernel(**given)
    do = torch.randn_like(out)
    stages = qdelta.stages(**given, chunk=64)
    mine = {"my_out": out, "my_state": state, "my_a": stages["A"], "my_w": stages["W"]}
    mine |= {"my_dg": qdelta.backward(**given, grad_out=do)["g"], "my_kernel": my_kernel}
    names = {"qdelta": qdelta, "do": do} | given | mine
    for block in blocks("how-to/checker.md"):
        exec(block.replace('device="cuda"', 'device="cpu"'), names)
        assert names["report"].ok
    assert capsys.readouterr().out


def test_transformers():
    ids = token_ids(1, 8)
    names = run(
        "how-to/transformers.md",
        model=build("qwen3_5_text"),
        inputs={"input_ids": ids, "max_new_tokens": 2},
        examples=[{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}],
    )
    assert names["tokens"].shape == (1, 10)
    assert names["patch"].calls > 0
    assert names["loss"] > 0


def test_fla():
    pytest.importorskip("fla")
    names = run("how-to/fla.md")
    assert names["out"].any()
    assert names["patch"].calls > 0


def test_language_model():
    assert run("how-to/language-model.md", slice(1))["model"].config.hidden_size == 128


def test_language_model_from_gated_deltanet():
    models = pytest.importorskip("fla.models")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2}
    config = models.GatedDeltaNetConfig(**sizes, head_dim=8)
    models.GatedDeltaNetForCausalLM(config).save_pretrained("a-gated-deltanet")
    assert run("how-to/language-model.md", slice(1, None), lm=lm)["model"].config.lam_gate


def test_memory(capsys, monkeypatch):
    filler = "The sun was up, and the day was long. " * 100
    Path("filler.txt").write_text(filler, "utf-8")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([filler], 300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    sizes = {"hidden_size": 16, "num_heads": 2, "head_dim": 8, "intermediate_size": 16}
    model = lm.QDeltaForCausalLM(lm.QDeltaConfig(vocab_size=300, num_hidden_layers=3, **sizes))
    # The page's study of 144 sources is slow. test_memory_study.py has whole studies.
    monkeypatch.setattr(qdelta.memory, "hold_out", lambda sources, **_: (sources[:1], sources[1:2]))
    given = {name: tensor.double().numpy() for name, tensor in inputs().items()}
    given |= {"lam": np.full((1, 70, 2), 0.5), "oslo": 1, "lima": 2, "rome": 3, "bern": 4}
    given |= {"donor_ids": token_ids(1, 12), "recipient_ids": token_ids(1, 12), "filler": filler}
    given |= {"model": model, "tokenizer": tokenizer, "encode": lambda text: list(text.encode())}

    names = run("how-to/memory.md", **given)

    assert "donor write" in capsys.readouterr().out
    assert names["study"].effects([names["source"]], [(2, 1)])["halfway"].margin_shift != 0
