"""The command `dynamics`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

import qdelta
from qdelta import memory
from qdelta._call import Call, bad, tensors_of
from qdelta.experiments import _inputs
from qdelta.experiments._folder import Folder
from qdelta.experiments._settings import Dynamics
from qdelta.memory._command import table

Figures = dict[str, float]


def theory(trace: qdelta.Trace) -> Figures:
    """Over the tokens and heads of one layer."""
    return {
        "βa": float(trace.beta_a.mean()),
        "drift": float(trace.drift.mean()),
        "drift with decay": float(trace.gated_drift.mean()),
        "cosine": float(np.nanmean(trace.cosine)),
        "0 < βa < 2 (%)": float(100 * trace.contracts.mean()),
        "growth > 1 (%)": float(100 * (trace.growth > 1 + 1e-9).mean()),
        "max ‖S‖": float(trace.state_norm.max()),
    }


def _with_vectors_in(dtype: torch.dtype, call: Call) -> Call:
    """Gates stay as the layer made them."""
    return call._replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype), out_dtype=None)


def _percent(got: Tensor, want: Tensor, dims: tuple[int, ...] | None = None) -> float:
    """The relative error in the Frobenius norm; with `dims`, the largest along the other one."""
    error, size = (torch.linalg.vector_norm(t, dim=dims) for t in (got.cpu() - want, want))
    return float(100 * torch.where(error == 0, 0, error / size).max())


def bf16_errors(call: Call, device: str) -> tuple[Figures, str]:
    """Against the reference in float64, and the kernel that made them."""
    rounded = _with_vectors_in(torch.bfloat16, call)
    on_rounded, on_original = (
        qdelta.forward(**_with_vectors_in(torch.float64, c)._replace(method="reference")._asdict())
        for c in (rounded, call)
    )
    arguments = rounded._asdict() | {n: t.to(device) for n, t in tensors_of(rounded, {}).items()}
    arguments["precision"] = "bf16" if device == "cpu" else "auto"
    (out, state), choice = qdelta.forward(**arguments), qdelta.explain(**arguments)
    return {
        "output": _percent(out, on_rounded[0]),
        "state": _percent(state, on_rounded[1]),
        "max output of a head": _percent(out, on_rounded[0], (0, 1, 3)),
        "output, with the inputs' rounding": _percent(out, on_original[0]),
        "state, with the inputs' rounding": _percent(state, on_original[1]),
    }, f"`{choice.kernel}`" + (f" ({choice.obstacle})" if choice.obstacle else "")


@torch.no_grad()
def _measure(model: Any, ids: Tensor, device: str) -> dict[int, dict[str, Any]]:
    with memory.record(model) as recording:
        model(ids[None].to(device), use_cache=False)
    found = {}
    for layer, recorded in recording.items():
        errors, kernel = bf16_errors(recorded._call, device)
        found[layer] = {"theory": theory(recorded.trace()), "errors": errors, "kernel": kernel}
    return found


def _table(title: str, passages: list[dict[str, Any]], part: str) -> str:
    layers = list(passages[0])
    columns = list(passages[0][layers[0]][part])

    def cell(column: str, chosen: list[str]) -> str:
        values = np.array([[passage[n][part][column] for n in chosen] for passage in passages])
        figure = values.max() if column.startswith("max") else memory.bootstrap(values.mean(1))
        return format(figure, ".3g").replace("-", "−")

    groups = {f"layer {layer}": [layer] for layer in layers} | {"all": layers}
    rows = (
        [name, *(cell(column, chosen) for column in columns)] for name, chosen in groups.items()
    )
    return table(title, ["", *columns], rows)


def run(
    settings: Dynamics, model: str, fla: bool, text: Path, folder: Path, device: str | None
) -> str:
    words, device = _inputs.read_text(text), _inputs.chosen_device(device)
    loaded, tokenizer = _inputs.load_model(model, fla, device)
    needed = settings.passages * settings.context
    ids = tokenizer.encode(words[: needed * _inputs.CHARACTERS_PER_TOKEN], verbose=False)
    if len(ids) < needed:
        raise bad(str(text), f"{needed} tokens or more, for --passages times --context", len(ids))
    saved = Folder(
        folder,
        settings,
        model=_inputs.fingerprint(loaded),
        text=_inputs.digest(words),
        device=device,
    )
    rows = torch.tensor(ids[:needed]).view(settings.passages, -1)
    passages = [
        saved.kept(f"results/passage{n}", _measure, loaded, rows[n], device)
        for n in tqdm(range(len(rows)), "passages", delay=2)
    ]
    kernels = sorted({layer["kernel"] for passage in passages for layer in passage.values()})
    parts = [
        f"Means, with 95% intervals, over {len(rows)} passages of {settings.context} tokens.\n",
        _table("The theory's quantities", passages, "theory"),
        "The Q-Delta paper has a βa of 0.043, a drift of 0.538 and a cosine of 0.073.\n",
        _table("Errors in bf16 (%)", passages, "errors"),
        f"The kernel on {device} was {' or '.join(kernels)}.\n",
    ]
    return "\n".join(parts)
