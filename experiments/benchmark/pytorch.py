"""The core suite in PyTorch, with what its tuning guide advises: channels last, fused Adam and fused attention."""

import torch
from models import TOKENS, Workload
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def channels_first():
    return Apply(lambda x: x.permute(0, 3, 1, 2))


def skip(*layers, shortcut=None):
    return Apply(lambda x, body, short: body(x) + short(x), nn.Sequential(*layers), shortcut or nn.Identity())


def mlp():
    return [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()], 128


def convnet():
    stages = [one for pair in ((1, 32), (32, 64)) for one in (nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    return [channels_first(), *stages, nn.Flatten(), nn.Dropout(0.5)], 5 * 5 * 64


def resnet20():
    def unit(before, after, size=3):
        stride = max(after // max(before, 16), 1)
        return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))

    layers, before = [channels_first(), unit(3, 16), nn.ReLU()], 16
    for after in [16] * 3 + [32] * 3 + [64] * 3:
        shortcut = unit(before, after, 1) if after > before else None
        layers += [skip(unit(before, after), nn.ReLU(), unit(after, after), shortcut=shortcut), nn.ReLU()]
        before = after
    return [*layers, Apply(lambda x: x.mean((2, 3)))], 64


def transformer(width=128, heads=4):
    def attend(x):
        split = x.view(*x.shape[:2], 3 * heads, -1).transpose(1, 2).chunk(3, 1)
        return functional.scaled_dot_product_attention(*split, is_causal=True).transpose(1, 2).flatten(2)

    layers = [nn.Embedding(TOKENS, width), Apply(lambda x, offsets: x + offsets.weight, nn.Embedding(64, width))]
    for _ in range(4):
        layers.append(skip(nn.LayerNorm(width), nn.Linear(width, 3 * width), Apply(attend), nn.Linear(width, width)))
        layers.append(skip(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)))
    return [*layers, nn.LayerNorm(width)], width


def lstm():
    return [nn.Embedding(TOKENS, 64), Apply(lambda x, rnn: rnn(x)[0][:, -1], nn.LSTM(64, 128, batch_first=True))], 128


def epochs(workload: Workload, mixed: bool, compiled: bool):
    """Trains an epoch for each item that is taken, and yields its last loss."""
    layers, features = globals()[workload.body.__name__]()
    model = nn.Sequential(*layers, nn.Linear(features, workload.classes)).to(memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    x, y = map(torch.from_numpy, workload.data())

    def score(inputs, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits = model(inputs).float().flatten(0, -2)
        return functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).sum()

    score = torch.compile(score) if compiled else score
    while True:
        for batch in torch.randperm(len(x)).view(-1, workload.batch_size):
            adam.zero_grad()
            loss, _ = score(x[batch], y[batch].flatten().long())
            loss.backward()
            adam.step()
        yield loss.item()
