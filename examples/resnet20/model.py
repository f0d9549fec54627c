"""ResNet-20 as He, Zhang, Ren and Sun give it for CIFAR-10. It is plain Flax, and knows nothing of encryption."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp

ACTIVATIONS = {"relu": nn.relu, "silu": nn.silu}

conv = functools.partial(nn.Conv, kernel_size=(3, 3), padding=1, use_bias=False)


class Block(nn.Module):
    features: int
    stride: int = 1
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, x, train=False):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        y = self.activation(norm()(conv(self.features, strides=self.stride)(x)))
        y = norm()(conv(self.features)(y))
        x = x[..., :: self.stride, :: self.stride, :]
        shortcut = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.features - x.shape[-1])])
        return self.activation(y + shortcut)


class ResNet20(nn.Module):
    activation: Callable = nn.relu
    widths: tuple[int, ...] = (16, 32, 64)
    blocks: int = 3

    @nn.compact
    def __call__(self, image, train=False):
        x = conv(self.widths[0])(image)
        x = self.activation(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        for stage, features in enumerate(self.widths):
            for block in range(self.blocks):
                x = Block(features, 2 if stage and not block else 1, self.activation)(x, train)
        return nn.Dense(10)(x.mean(axis=(-3, -2)))
