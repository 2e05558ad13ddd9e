"""PyTorch adapters: `CausalLMDataset` for trainers that sample by themselves, `TorchLoader` for the rest."""

from tokenmill.errors import import_extra

import_extra("torch", "torch", "tokenmill.torch")

from tokenmill.torch.causal_lm import CausalLMDataset  # noqa: E402
from tokenmill.torch.loader import TorchLoader  # noqa: E402

__all__ = ["CausalLMDataset", "TorchLoader"]
