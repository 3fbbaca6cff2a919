"""How far 16-bit states drift from float32 ones in decode. Prints a Markdown table."""

import argparse
from typing import Any

import torch
from safetensors.torch import load_file

import qdelta

SIZE = 128


def drift(inputs: dict[str, Any], dtype: torch.dtype, period: int) -> str:
    """The relative error of all heads, and of the worst, if the state is written every `period`."""
    _, want = qdelta.forward(**inputs, l2norm=True)
    state = torch.zeros_like(want, dtype=dtype)
    for start in range(0, inputs["g"].shape[1], period):
        part = {name: tensor[:, start : start + period] for name, tensor in inputs.items()}
        qdelta.advance(state, **part, l2norm=True)
    error = state.float() - want
    worst = (error.norm(dim=(2, 3)) / want.norm(dim=(2, 3))).max()
    return f"{error.norm() / want.norm():.2%}, {worst:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", help="a safetensors file with g and beta, each [1, T, heads]")
    gates = load_file(parser.parse_args().gates)
    g, beta = gates["g"].float(), gates["beta"].float()
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *g.shape, SIZE).unbind()
    independent = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    correlated = {**independent, "k": k + 3 * torch.randn_like(k[:, :1])}  # cosines of 0.9

    print("| State | Written | Independent keys | Correlated keys |\n|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float16):
        for period in (1, 4, 16):
            cells = (drift(inputs, dtype, period) for inputs in (independent, correlated))
            print(f"| {dtype} | every {period} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
