"""PyTorch jobs whose tensors keep changing size, in plain PyTorch so that they start quickly.

Each job builds its model and returns a function that runs one round. A round returns a number that
depends on all of its work.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Round = Callable[[], Tensor]
VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 32000, 1024, 16, 2816, 8


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_gate = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor, cache: list[Tensor]) -> Tensor:
        normed = self.before_attention(x)
        query, key, value = (p(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for p in self.projections)
        is_prompt = not cache
        if not is_prompt:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        cache[:] = key, value
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=is_prompt)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.before_gate(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """A language model of Llama's shape, without positions."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
        self.bfloat16()

    def forward(self, tokens: Tensor, caches: list[list[Tensor]]) -> Tensor:
        x = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache)
        return x


def empty_caches() -> list[list[Tensor]]:
    return [[] for _ in range(LAYERS)]


def generate(device: str, quick: bool) -> Round:
    with torch.device(device):
        model = Decoder()

    @torch.no_grad()
    def run() -> Tensor:
        tokens = torch.randint(VOCABULARY, (2, 8) if quick else (64, 200), device=device)
        caches = empty_caches()
        for _ in range(3 if quick else 150):
            logits = model.head(model(tokens, caches)[:, -1:])
            tokens = logits.argmax(-1)
        return logits.float().abs().mean()

    return run


def training(optimizer: torch.optim.Optimizer, loss_at: Callable[[int], Tensor], sizes: list[int]) -> Round:
    def run() -> Tensor:
        for size in random.sample(sizes, len(sizes)):
            loss = loss_at(size)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return run


def train(device: str, quick: bool) -> Round:
    with torch.device(device):
        model = Decoder()

    def loss_at(length: int) -> Tensor:
        tokens = torch.randint(VOCABULARY, (8, length + 1), device=device)
        logits = model.head(model(tokens[:, :-1], empty_caches()))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    lengths = [2, 3] if quick else [random.randint(100, 1500) for _ in range(24)]
    return training(torch.optim.AdamW(model.parameters(), lr=1e-5), loss_at, lengths)


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def vision(device: str, quick: bool) -> Round:
    """Trains a ResNet-18 on images of six sizes. cuDNN takes long over each size that is new to it."""
    with torch.device(device):
        layers = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for inputs, outputs in (64, 64), (64, 128), (128, 256), (256, 512):
            layers += [Residual(inputs, outputs, outputs // inputs), Residual(outputs, outputs, 1)]
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    batch = 2 if quick else 64

    def loss_at(side: int) -> Tensor:
        images = torch.randn(batch, 3, side, side, device=device)
        return F.cross_entropy(model(images), torch.randint(1000, (batch,), device=device))

    sides = [32, 48] if quick else [160, 208, 256, 304, 368, 448] * 4
    return training(torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), loss_at, sides)


JOBS = {job.__name__: job for job in (generate, train, vision)}
