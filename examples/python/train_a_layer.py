"""Trains one Q-Delta layer to look up the value that followed a key, then decodes with a cache."""

import torch

from qdelta.nn import Cache, QDelta

SYMBOLS, PAIRS, WIDTH = 8, 4, 32


def draw(batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of key, value, key, value, ..., then one of the keys again; and its value."""
    keys = torch.rand(batch, SYMBOLS).argsort()[:, :PAIRS]
    values = torch.randint(SYMBOLS, (batch, PAIRS))
    asked = torch.randint(PAIRS, (batch, 1))
    pairs = torch.stack([keys, SYMBOLS + values], -1).flatten(1)
    return torch.cat([pairs, keys.gather(1, asked)], 1), values.gather(1, asked)[:, 0]


torch.manual_seed(0)
embed, head = torch.nn.Embedding(2 * SYMBOLS, WIDTH), torch.nn.Linear(WIDTH, SYMBOLS)
layer = QDelta(WIDTH, num_heads=2, expand_v=1, conv_size=2)
model = torch.nn.Sequential(embed, layer, head)
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(300):
    tokens, answers = draw(64)
    optimiser.zero_grad()
    torch.autograd.backward(torch.nn.functional.cross_entropy(model(tokens)[:, -1], answers))
    optimiser.step()

with torch.no_grad():
    tokens, answers = draw(500)
    cache = Cache()
    layer(embed(tokens[:, :-1]), cache)
    guesses = head(layer(embed(tokens[:, -1:]), cache))[:, 0].argmax(-1)
recall = (guesses == answers).float().mean()
print(f"recall {recall:.0%}, where chance is {1 / SYMBOLS:.0%}")
assert recall > 0.9
