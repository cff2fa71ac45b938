"""YOLO detectors as their papers and configuration files describe them, up to the head's last convolutions."""

import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d


def create_conv_block(in_channels, out_channels, kernel=1, stride=1, activation=nn.SiLU):
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2), activation())


def upsample_2x(x):
    return interpolate(x, scale_factor=2.0)


class Bottleneck(nn.Sequential):
    def __init__(self, width, first_kernel, residual):
        super().__init__(create_conv_block(width, width, first_kernel), create_conv_block(width, width, 3))
        self.residual = residual

    def forward(self, x):
        return x + super().forward(x) if self.residual else super().forward(x)


class C3(nn.Module):
    def __init__(self, inputs, outputs, depth=1, residual=False):
        super().__init__()
        blocks = [Bottleneck(outputs // 2, 1, residual) for _ in range(depth)]
        self.bottlenecks = nn.Sequential(create_conv_block(inputs, outputs // 2), *blocks)
        self.shortcut, self.last = create_conv_block(inputs, outputs // 2), create_conv_block(outputs, outputs)

    def forward(self, x):
        return self.last(torch.cat([self.bottlenecks(x), self.shortcut(x)], 1))


class C2f(nn.Module):
    def __init__(self, inputs, outputs, depth=1, residual=False):
        super().__init__()
        self.first, self.last = (
            create_conv_block(inputs, outputs),
            create_conv_block((2 + depth) * outputs // 2, outputs),
        )
        self.blocks = nn.ModuleList(Bottleneck(outputs // 2, 3, residual) for _ in range(depth))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class SmallYolo(nn.Module):
    """YOLOv5s or YOLOv8s, which have the same topology."""

    def __init__(self, version):
        super().__init__()
        block, depths, stem_kernel = (C3, [1, 2, 3, 1], 6) if version == 5 else (C2f, [1, 2, 2, 1], 3)
        self.stem = create_conv_block(3, 32, stem_kernel, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(create_conv_block(width // 2, width, 3, 2), block(width, width, depth, residual=True))
            for width, depth in zip([64, 128, 256, 512], depths)
        )
        self.sppf_input, self.sppf_output = create_conv_block(512, 256), create_conv_block(1024, 512)
        top, middle = (256, 128) if version == 5 else (512, 256)
        self.lateral = nn.ModuleList(
            [create_conv_block(512, top), create_conv_block(256, middle)] if version == 5 else [nn.Identity()] * 2
        )
        self.up = nn.ModuleList([block(top + 256, 256), block(middle + 128, 128)])
        self.downsample = nn.ModuleList([create_conv_block(128, 128, 3, 2), create_conv_block(256, 256, 3, 2)])
        self.down = nn.ModuleList([block(128 + middle, 256), block(256 + top, 512)])

        def create_branch(width, hidden, outputs):
            return nn.Sequential(
                create_conv_block(width, hidden, 3), create_conv_block(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)
            )

        self.heads = nn.ModuleList(
            nn.ModuleList(
                [nn.Conv2d(width, 255, 1)]
                if version == 5
                else [create_branch(width, 64, 64), create_branch(width, 128, 80)]
            )
            for width in (128, 256, 512)
        )

    def forward(self, x):
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.sppf_input(levels[4])]
        for _ in range(3):
            pools.append(max_pool2d(pools[-1], 5, 1, 2))
        top = self.lateral[0](self.sppf_output(torch.cat(pools, 1)))
        middle = self.lateral[1](self.up[0](torch.cat([upsample_2x(top), levels[3]], 1)))
        results = [self.up[1](torch.cat([upsample_2x(middle), levels[2]], 1))]
        for downsample, down, skip in zip(self.downsample, self.down, (middle, top)):
            results.append(down(torch.cat([downsample(results[-1]), skip], 1)))
        return [branch(level) for head, level in zip(self.heads, results) for branch in head]
