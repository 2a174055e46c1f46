"""The models in PyTorch, with what its tuning guide advises: channels last, fused Adam and fused attention."""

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


def attend(length, width, depth, heads, causal, dropout=0.0):
    def core(x):
        split = x.view(*x.shape[:2], 3 * heads, -1).transpose(1, 2).chunk(3, 1)
        return functional.scaled_dot_product_attention(*split, is_causal=causal).transpose(1, 2).flatten(2)

    layers = [Apply(lambda x, offsets: x + offsets.weight, nn.Embedding(length, width))]
    for _ in range(depth):
        layers.append(skip(nn.LayerNorm(width), nn.Linear(width, 3 * width), Apply(core), nn.Linear(width, width)))
        widened = [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout)]
        layers.append(skip(*widened, nn.Linear(4 * width, width)))
    return [*layers, nn.LayerNorm(width)]


def transformer(length=64, width=128, depth=4, heads=4):
    return [nn.Embedding(TOKENS, width), *attend(length, width, depth, heads, causal=True)], width


def lstm():
    return [nn.Embedding(TOKENS, 64), Apply(lambda x, rnn: rnn(x)[0][:, -1], nn.LSTM(64, 128, batch_first=True))], 128


def bidirectional_gru():
    """Without a mask, which is in PyTorch's favour."""
    both_ways = Apply(lambda x, rnn: rnn(x)[0], nn.GRU(48, 64, batch_first=True, bidirectional=True))
    last = Apply(lambda x, rnn: rnn(x)[0][:, -1], nn.GRU(128, 64, batch_first=True))
    return [nn.Embedding(TOKENS, 48), both_ways, last], 64


def text_convnet():
    def pooled(x, *sizes):
        return torch.cat([size(x.transpose(1, 2)).relu().amax(2) for size in sizes], 1)

    return [nn.Embedding(TOKENS, 64), Apply(pooled, nn.Conv1d(64, 96, 3), nn.Conv1d(64, 96, 5)), nn.Dropout(0.3)], 192


def separable_convnet():
    layers = [channels_first(), nn.Conv2d(3, 24, 3, 2, 1)]
    for before, after in ((24, 48), (48, 48), (48, 96)):
        layers += [nn.Conv2d(before, before, 3, 1, 1, groups=before), nn.BatchNorm2d(before), nn.ReLU6()]
        layers += [nn.Conv2d(before, after, 1), nn.BatchNorm2d(after), nn.ReLU6()]
    return [*layers, Apply(lambda x: x.mean((2, 3)))], 96


def patch_transformer():
    patches = [Apply(lambda x: x.view(-1, 64, 48)), nn.Linear(48, 96)]
    return [*patches, *attend(64, 96, 3, 3, causal=False, dropout=0.1), Apply(lambda x: x.mean(1))], 96


def tabular_net():
    blocks = [[nn.Linear(width, 192), nn.BatchNorm1d(192), nn.SiLU(), nn.Dropout(0.2)] for width in (50, 192, 192, 192)]
    return [layer for block in blocks for layer in block], 192


def backbone(family: str, features: int, **config):
    import transformers

    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**config))
    return [channels_first(), Apply(lambda x, body: body(x).last_hidden_state.mean((2, 3)), model)], features


def resnet50():
    return backbone("ResNet", 2048, downsample_in_bottleneck=True)  # as in Keras's


resnet50_at_128 = resnet50


def mobilenet_v2():
    return backbone("MobileNetV2", 1280)


def efficientnet_b0():
    return backbone("EfficientNet", 1280, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)


def convnext_tiny():
    return backbone("ConvNext", 768)


def transformer_25m():
    return transformer(128, 512, 8, 8)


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
