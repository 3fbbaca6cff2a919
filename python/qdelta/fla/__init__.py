"""The functions of flash-linear-attention 0.6.2, by its names and signatures.

They take NumPy arrays as well as torch tensors, and return the output and the final state, which is
None unless `output_final_state` is set. An option that would change the result is either honoured
or refused.
"""

from qdelta.fla._delta import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_kda,
    chunk_qdelta_rule,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    fused_recurrent_qdelta_rule,
)
from qdelta.fla._dplr import (
    chunk_dplr_delta_rule,
    chunk_rwkv7,
    fused_mul_recurrent_rwkv7,
    fused_recurrent_dplr_delta_rule,
    fused_recurrent_rwkv7,
)
from qdelta.fla._generalised import (
    chunk_comba,
    chunk_gated_delta_product,
    chunk_gdn2,
    fused_recurrent_comba,
    fused_recurrent_gdn2,
)
from qdelta.fla._linear import (
    chunk_gla,
    chunk_linear_attn,
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_linear_attn,
    fused_recurrent_simple_gla,
)
from qdelta.fla._retention import (
    chunk_retention,
    fused_chunk_retention,
    fused_recurrent_retention,
)

chunk_gdn = chunk_gated_delta_rule
fused_chunk_linear_attn = chunk_linear_attn
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "chunk_comba",
    "chunk_delta_rule",
    "chunk_dplr_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_qdelta_rule",
    "chunk_retention",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_retention",
    "fused_chunk_simple_gla",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_comba",
    "fused_recurrent_delta_rule",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_qdelta_rule",
    "fused_recurrent_retention",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
]
