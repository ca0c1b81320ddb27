import torch
import torch.nn.functional as F
from torch import nn

from tests.convert.support import scramble

WIDTH, HEADS, CONTEXT = 16, 2, 12


class TheirGPT(nn.Module):
    """A model as nanoGPT-style scripts write it, sharing no code with ours."""

    def __init__(self, vocabulary=256, bias=True, qkv=("c_attn",), tied=True, gated=False):
        super().__init__()
        self.qkv, self.gated = qkv, gated
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocabulary, WIDTH),
                "wpe": nn.Embedding(CONTEXT, WIDTH),
                "h": nn.ModuleList(self.block(bias) for _ in range(2)),
                "ln_f": nn.LayerNorm(WIDTH, bias=bias),
            }
        )
        self.lm_head = nn.Linear(WIDTH, vocabulary, bias=False)
        if tied:
            self.transformer.wte.weight = self.lm_head.weight
        scramble(self)

    def block(self, bias):
        block = nn.Module()
        block.ln_1 = nn.LayerNorm(WIDTH, bias=bias)
        block.attn = nn.ModuleDict({x: nn.Linear(WIDTH, 3 * WIDTH // len(self.qkv), bias) for x in self.qkv})
        block.attn.c_proj = nn.Linear(WIDTH, WIDTH, bias)
        block.attn.register_buffer("bias", torch.ones(1, 1, CONTEXT, CONTEXT).tril())
        block.ln_2 = nn.LayerNorm(WIDTH, bias=bias)
        block.mlp = nn.Module()
        block.mlp.c_fc = nn.Linear(WIDTH, (8 if self.gated else 4) * WIDTH, bias)
        block.mlp.c_proj = nn.Linear(4 * WIDTH, WIDTH, bias)
        return block

    def forward(self, ids):
        x = self.transformer.wte(ids) + self.transformer.wpe.weight[: ids.shape[1]]
        for block in self.transformer.h:
            qkv = torch.cat([block.attn[name](block.ln_1(x)) for name in self.qkv], dim=-1)
            q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(y.transpose(1, 2).flatten(2))
            y = block.mlp.c_fc(block.ln_2(x))
            y = F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1] if self.gated else F.gelu(y, approximate="tanh")
            x = x + block.mlp.c_proj(y)
        return self.lm_head(self.transformer.ln_f(x))
