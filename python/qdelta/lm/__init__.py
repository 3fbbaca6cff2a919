"""The Q-Delta paper's language model. Importing this registers it with transformers."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from qdelta.lm._cache import QDeltaCache
from qdelta.lm._config import QDeltaConfig
from qdelta.lm._convert import from_fla, to_qdelta
from qdelta.lm._model import QDeltaForCausalLM, QDeltaModel

__all__ = [
    "QDeltaCache",
    "QDeltaConfig",
    "QDeltaForCausalLM",
    "QDeltaModel",
    "from_fla",
    "to_qdelta",
]

AutoConfig.register(QDeltaConfig.model_type, QDeltaConfig)
AutoModel.register(QDeltaConfig, QDeltaModel)
AutoModelForCausalLM.register(QDeltaConfig, QDeltaForCausalLM)
