"""For inference engines. The modules `vllm` and `sglang` have those engines' calls."""

from qdelta.serving._deferred import DeferredDecode

__all__ = ["DeferredDecode"]
