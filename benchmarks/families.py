"""PyTorch modules of the families away from the usual workloads, in which a compiler's cliffs show."""

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def pooled_head(width):
    return nn.Sequential(Apply(lambda x: x.mean(tuple(range(2, x.ndim)))), nn.Linear(width, 10))


def normalized(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, 32, 64), (32, 64, 128)))
        self.up = nn.ModuleList(map(self.block, (128 + 64, 64 + 32), (64, 32)))
        self.head = nn.Conv2d(32, 10, 1)

    @staticmethod
    def block(inputs, outputs):
        layers = (
            (nn.Conv2d(each, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for each in (inputs, outputs)
        )
        return nn.Sequential(*(each for layer in layers for each in layer))

    def forward(self, x):
        skipped = []
        for level, block in enumerate(self.down):
            skipped.append(x := block(functional.max_pool2d(x, 2) if level else x))
        for block, skip in zip(self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1))
        return self.head(x).permute(0, 2, 3, 1)


def recurrent(kind, **options):
    layers = kind(128, 256, 2, batch_first=True, **options)
    return nn.Sequential(layers, Apply(lambda both: both[0]), nn.Linear(256 * (1 + layers.bidirectional), 10))


def dilated():
    blocks = (
        Residual(nn.Conv1d(128, 128, 3, padding=step, dilation=step), nn.BatchNorm1d(128), nn.ReLU())
        for step in (1, 2, 4, 8, 16, 32)
    )
    return nn.Sequential(nn.Conv1d(4, 128, 7, padding=3), *blocks, pooled_head(128))


def volumes():
    blocks = (
        nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())
        for inputs, outputs in ((1, 16), (16, 32), (32, 64), (64, 64))
    )
    return nn.Sequential(*(each for block in blocks for each in (block, nn.MaxPool3d(2))), pooled_head(64))


def depthwise():
    def inverted(inputs, outputs):
        wide, stride = 6 * inputs, 1 if inputs == outputs else 2
        return (Residual if stride == 1 else nn.Sequential)(
            normalized(inputs, wide, 1, activation=nn.ReLU6),
            normalized(wide, wide, 3, stride, wide, nn.ReLU6),
            normalized(wide, outputs, 1, activation=nn.Identity),
        )

    widths = [16, 24, 24, 32, 32, 64, 64, 64, 160, 160]
    return nn.Sequential(normalized(3, 16, 3, 2), *map(inverted, widths, widths[1:]), pooled_head(160))


def grouped():
    def block(width):
        inner = width // 2
        return Residual(normalized(width, inner, 1), normalized(inner, inner, 3, 1, 32), normalized(inner, width, 1))

    first = normalized(3, 256, 7, 4), block(256), block(256)
    return nn.Sequential(*first, normalized(256, 512, 1, 2), block(512), block(512), pooled_head(512))


def large_kernels():
    def block(width):
        return Residual(
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            Apply(lambda x: x.permute(0, 2, 3, 1)),
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            Apply(lambda x: x.permute(0, 3, 1, 2)),
        )

    first = nn.Conv2d(3, 96, 4, 4), block(96), block(96)
    return nn.Sequential(*first, nn.Conv2d(96, 192, 2, 2), block(192), block(192), pooled_head(192))


def small_images():
    stages = (
        nn.Sequential(normalized(inputs, outputs, 3), Residual(normalized(outputs, outputs, 3)), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
    )
    return nn.Sequential(*stages, pooled_head(64))


def autoencoder():
    down = (nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU()) for a, b in ((3, 32), (32, 64), (64, 128)))
    up = (nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.ReLU()) for a, b in ((128, 64), (64, 32)))
    return nn.Sequential(*down, *up, nn.ConvTranspose2d(32, 10, 4, 2, 1), Apply(lambda x: x.permute(0, 2, 3, 1)))


class SelfAttention(nn.Module):
    def __init__(self, width, heads, is_causal=False, biased_length=0):
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.bias = nn.Parameter(torch.randn(heads, biased_length, biased_length) / 50) if biased_length else None

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.inward(x).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, self.bias, is_causal=self.is_causal)
        return self.outward(mixed.transpose(1, 2).reshape(rows, length, width))


class InWindows(nn.Sequential):
    """Its layers see windows of 7 x 7 of a [batch, side, side, width] image that is rolled by `shift`."""

    def __init__(self, shift, *layers):
        super().__init__(*layers)
        self.shift = shift

    def forward(self, x):
        _, side, _, width = x.shape
        x = x.roll((-self.shift, -self.shift), (1, 2)) if self.shift else x
        windows = x.reshape(-1, side // 7, 7, side // 7, 7, width).transpose(2, 3)
        x = super().forward(windows.reshape(-1, 49, width)).view(windows.shape).transpose(2, 3).reshape(x.shape)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


def encoder_layer(width, attention):
    dense = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return nn.Sequential(Residual(nn.LayerNorm(width), attention), Residual(*dense))


def windowed():
    layers = (encoder_layer(96, InWindows(shift, SelfAttention(96, 3, biased_length=49))) for shift in (0, 3, 0, 3))
    patches = nn.Conv2d(3, 96, 4, 4), Apply(lambda x: x.permute(0, 2, 3, 1))
    return nn.Sequential(*patches, *layers, Apply(lambda x: x.mean((1, 2))), nn.Linear(96, 10))


def decoder(width, count):
    layers = (encoder_layer(width, SelfAttention(width, width // 64, is_causal=True)) for _ in range(count))
    return nn.Sequential(nn.Embedding(1000, width), *layers, nn.LayerNorm(width), nn.Linear(width, 10))


def wide_embeddings():
    table = nn.Embedding(200_000, 128)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(26 * 128, 256), nn.ReLU(), nn.Linear(256, 10))


def powers_of_two():
    layers = (nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(3))
    return nn.Sequential(*layers, nn.Linear(2048, 10))


MODULES = {
    "unet": UNet,
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
    "conv1d": dilated,
    "conv3d": volumes,
    "depthwise": depthwise,
    "grouped": grouped,
    "large-kernels": large_kernels,
    "small-images": small_images,
    "transposed": autoencoder,
    "windowed": windowed,
    "long": lambda: decoder(256, 2),
    "embeddings": wide_embeddings,
    "one-row": lambda: decoder(512, 4),
    "powers": powers_of_two,
}
