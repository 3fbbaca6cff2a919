"""How far 16-bit states drift from float32 ones in decode. Prints a Markdown table."""

import argparse

import torch
from safetensors.torch import load_file

import qdelta

SIZE = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", help="a safetensors file with g and beta, each [1, T, heads]")
    gates = load_file(parser.parse_args().gates)
    g, beta = gates["g"].float(), gates["beta"].float()
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *g.shape, SIZE).unbind()
    _, want = qdelta.forward(q, k, v, g=g, beta=beta, l2norm=True)

    print("| State | Written | All heads | Worst head |\n|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float16):
        for period in (1, 4, 16):
            state = torch.zeros_like(want, dtype=dtype)
            for start in range(0, g.shape[1], period):
                parts = [tensor[:, start : start + period] for tensor in (q, k, v, g, beta)]
                qdelta.advance(state, *parts[:3], g=parts[3], beta=parts[4], l2norm=True)
            error = state.float() - want
            worst = (error.norm(dim=(2, 3)) / want.norm(dim=(2, 3))).max()
            print(f"| {dtype} | every {period} | {error.norm() / want.norm():.2%} | {worst:.2%} |")


if __name__ == "__main__":
    main()
