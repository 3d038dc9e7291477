"""An extra loss and a curve of your own: the z-loss keeps the softmax's normalizer near 1."""

from torch import Tensor

import agpt_core
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.pytorch.transformer import TransformerModule
from agpt_core.plugins import torch_model


@torch_model("z-loss")
class ZLoss(TransformerModule):
    """The built-in transformer, with a penalty on the log of its softmax's normalizer."""

    def __init__(self, vocab_size: int, seq_len: int = 64, z: float = 1e-4) -> None:
        super().__init__(TransformerOptions(seq_len=seq_len), vocab_size)
        self.z = z

    def forward(self, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits = super().forward(tokens)
        agpt_core.log("max_logit", logits.max())
        return logits, {"z": self.z * logits.logsumexp(-1).square().mean()}
