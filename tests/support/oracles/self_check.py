"""Records PyTorch's float64 results for the model that `benday doctor` trains. It needs PyTorch."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from benday.api import self_check
from benday.api.self_check import EPSILON, HEADS, INNER, LAYERS, LEARNING_RATE, WIDTH, WORDS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(WORDS, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, ids):
        return self.blocks(self.convolution(self.embedding(ids).mT).mT) @ self.embedding.weight.T


def main():
    model, losses = LanguageModel().double(), []
    for name, weight in model.named_parameters():
        weight.data.copy_(torch.from_numpy(self_check.first_weight(name, tuple(weight.shape))))
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, eps=EPSILON, weight_decay=0)
    for batch in self_check.batches():
        ids, labels = map(torch.from_numpy, batch.values())
        loss = functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    changes = {name: self_check.summary_of_change(name, each.numpy()) for name, each in model.state_dict().items()}
    rows = ",\n".join(f'"{name}": [{norm:.7g}, {dot:.7g}]' for name, (norm, dot) in changes.items())
    text = f'{{"losses": {json.dumps(losses)}, "changes": {{\n{rows}\n}}}}\n'
    Path(self_check.__file__).with_suffix(".json").write_text(text)


if __name__ == "__main__":
    main()
