"""One unmodified Flax encoder block, on 16 tokens of width 64: encrypted on a GPU, and else in simulation."""

import time

import flax.linen as nn
import jax
import numpy as np

import fhejax as fhe

TOKENS, WIDTH, HEADS = 16, 64, 4
TOLERANCE, LIMIT = 1e-2, 4


class EncoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden)


def sequences(count, seed):
    """Stand-ins for embedded tokens. The weights are random too: this measures the arithmetic, and no task."""
    return (
        np.random.default_rng(seed).normal(size=(count, TOKENS, WIDTH)).clip(-LIMIT, LIMIT).astype(np.float32)
    )


def compile_block():
    """The program, and the same block in the clear."""
    weights = jax.jit(EncoderBlock().init)(jax.random.key(0), sequences(1, 0)[0])
    block = fhe.jit(lambda x: EncoderBlock().apply(weights, x), atol=TOLERANCE)
    spec = fhe.Encrypted((TOKENS, WIDTH), range=(-LIMIT, LIMIT))
    return block.compile(spec, calibrate=[(x,) for x in sequences(16, 0)]), block.reference


def encrypted(program, inputs):
    client = fhe.Client(program.interface.params)
    server = program.bind(client.evaluation_keys(program.interface.keys))
    for x in inputs:
        x = jax.block_until_ready(client.encrypt(x, program.interface.inputs[0]))
        start = time.perf_counter()
        y = jax.block_until_ready(server(x))
        print(f"{time.perf_counter() - start:.3f} s")
        yield client.decrypt(y)


def main():
    (program, clear), inputs = compile_block(), sequences(5, 1)
    print(program.summary())
    on_gpu = jax.default_backend() != "cpu"
    results = np.array([*encrypted(program, inputs)]) if on_gpu else program.simulate(inputs)
    with jax.default_matmul_precision("highest"):
        error = np.abs(results - jax.jit(clear)(inputs)).max()
    print(f"worst error {'under encryption' if on_gpu else 'in simulation'}: {error:.1e}")
    assert error <= TOLERANCE
    return program


if __name__ == "__main__":
    main()
