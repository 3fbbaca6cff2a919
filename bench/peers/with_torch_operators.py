"""The prefill kernels of SGLang and zentorch, which are PyTorch operators on bf16 inputs."""

import importlib
import os

import torch
from workload import Array, CannotRunError, Workload

CHUNK = 64


def _load(package: str) -> None:
    """Registers a package's operators, from the file that PACKAGE_LIBRARY names if that is set."""
    if library := os.environ.get(f"{package.split('.')[0].upper()}_LIBRARY"):
        torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    else:
        importlib.import_module(package)


class _Operator:
    def __init__(self, work: Workload, threads: int, state: Array) -> None:
        torch.set_num_threads(threads)
        self._vectors = [torch.from_numpy(array).bfloat16() for array in (work.q, work.k, work.v)]
        self._gates = torch.from_numpy(work.g), torch.from_numpy(work.beta).bfloat16()
        self._state = torch.from_numpy(state.copy())
        self._bounds = torch.tensor([0, work.shape.tokens], dtype=torch.int32)
        self._out = torch.empty(0)


class SGLang(_Operator):
    """The copy of the kernel that vLLM's CPU build has."""

    def __init__(self, work: Workload, threads: int) -> None:
        if not torch.cpu._init_amx():
            raise CannotRunError("it needs AMX")
        if work.shape.key_dim != work.shape.value_dim:
            raise CannotRunError("it needs K = V")
        _load("vllm._C")
        super().__init__(work, threads, work.state)
        self._slots = torch.zeros(1, dtype=torch.int32)

    def run(self) -> None:
        self._out, _ = torch.ops._C.chunk_gated_delta_rule_cpu(
            *self._vectors,
            *self._gates,
            self._state,
            output_final_state=True,
            cu_seqlens=self._bounds,
            head_first=False,
            use_qk_l2norm_in_kernel=False,
            initial_state_indices=self._slots,
        )

    def results(self) -> tuple[Array, Array]:
        return self._out.float().numpy(), self._state.numpy()


class Zentorch(_Operator):
    def __init__(self, work: Workload, threads: int) -> None:
        if torch.backends.cpu.get_cpu_capability() != "AVX512":
            raise CannotRunError("it needs AVX-512")
        _load("zentorch")
        super().__init__(work, threads, work.state.swapaxes(2, 3))
        chunks = -(-work.shape.tokens // CHUNK)
        self._chunks = torch.tensor([[0, chunk] for chunk in range(chunks)], dtype=torch.int32)
        self._offsets = torch.tensor([0, chunks], dtype=torch.int32)
        self._scale = work.shape.key_dim**-0.5

    def run(self) -> None:
        self._out, self._state = torch.ops.zentorch.gdn_chunk_gated_delta_rule_fwd(
            *self._vectors,
            *self._gates,
            self._scale,
            self._state,
            output_final_state=True,
            chunk_size=CHUNK,
            cu_seqlens=self._bounds,
            chunk_indices=self._chunks,
            chunk_offsets=self._offsets,
        )

    def results(self) -> tuple[Array, Array]:
        return self._out.float().numpy(), self._state.numpy().swapaxes(2, 3)
