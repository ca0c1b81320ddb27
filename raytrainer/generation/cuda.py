"""A model's weights in bfloat16, for decoding on CUDA."""

import torch
from torch import Tensor, nn

from raytrainer.model.transformer import Linear, Transformer


def to_bfloat16(model: Transformer, device: torch.device) -> None:
    """Move the model to `device`, with its weights in bfloat16. Rotary tables and logits stay float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device).bfloat16()
    model.to(device)
    if type(head := getattr(model.head, "out", None)) is Linear and head.bias is None:
        model.head.out = Float32Output(head)


class Float32Output(Linear):
    """A linear layer that does not round its sums: GPT-2's logits lie near -100, where bfloat16 is coarse."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight = plain.weight

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype)
        return torch.mm(rows, self.weight.T, out_dtype=torch.float32).view(*x.shape[:-1], self.out_features)
