"""Continue an encrypted prompt with distilgpt2, or do so in simulation, and compare it with the clear model.

One program reads the prompt, and another takes each further token. The keys and values stay encrypted on the server.
The client decrypts each step's logits, and picks the token.
"""

import functools

import gpt2
import jax
import numpy as np
import running
from texts import texts

import fhejax as fhe


def cache_reach(weights):
    """What no key or value can pass, since a layer norm comes before them."""

    def reach(i):
        gain, bias = (weights[f"h.{i}.ln_1.{name}"] for name in ("weight", "bias"))
        spread = (
            np.linalg.norm(gain[:, None] * weights[f"h.{i}.attn.c_attn.weight"], axis=0) * len(gain) ** 0.5
        )
        return (spread + np.abs(gpt2.dense(weights, f"h.{i}.attn.c_attn", bias)))[len(gain) :].max()

    return float(max(map(reach, range(gpt2.LAYERS))))


def stateful(model, weights, **options):
    """A program whose cache comes out as it went in. Each of its rows is written once, so it keeps its range."""
    reach = cache_reach(weights)

    def function(cache, x, *position):
        cache, logits = model(weights, cache, x, *position)
        return jax.tree.map(lambda x: fhe.assume_range(x, -reach, reach), cache), logits

    return fhe.jit(function, state="cache", guard=True, **options)


def embedding(weights, *shape):
    reach = float(np.abs(weights["wte.weight"]).max() + np.abs(weights["wpe.weight"]).max())
    return fhe.Encrypted(shape, range=(-reach, reach))


def compile_step(weights, empty, passages, start, **options):
    """It is calibrated on up to 8 of each passage's tokens from `start` on: a sample is only one token."""
    reach, positions = cache_reach(weights), len(empty[0][0])

    def samples():
        read, random = jax.jit(gpt2.prompt), np.random.default_rng(0)
        for x in passages:
            cache = read(weights, empty, x)[0]
            for position in random.permutation(np.arange(start, positions))[:8]:
                before = (np.arange(positions) < position)[:, None, None]
                yield jax.tree.map(functools.partial(np.multiply, before), cache), x[position], position

    cache = jax.tree.map(lambda x: fhe.Encrypted(x.shape, range=(-reach, reach)), empty)
    specs = cache, embedding(weights, gpt2.WIDTH), fhe.Public((), int, range=(start, positions - 1))
    return stateful(gpt2.step, weights, **options).compile(*specs, calibrate=samples())


def compile_prompt(weights, empty, prompts, step, **options):
    """For the cache that `step` takes."""
    function = stateful(gpt2.prompt, weights, params=step.interface.params, **options)
    specs = step.interface.inputs[0], embedding(weights, *prompts[0].shape)
    return function.compile(*specs, calibrate=((empty, x) for x in prompts))


def generate(weights, prompt, step, empty, ids, count):
    """The logits of each token that is added, by functions from (cache, ...) to (cache, clear logits)."""
    cache, logits = prompt(empty, gpt2.embed(weights, ids))
    yield logits
    for position in range(len(ids), len(ids) + count):
        cache, logits = step(cache, gpt2.embed(weights, [logits.argmax()], position)[0], position)
        yield logits


def encrypted(prompt, step):
    """The two programs as such functions. The cache is never decrypted."""
    client = fhe.Client(step.interface.params)
    keys = client.evaluation_keys(prompt.interface.keys | step.interface.keys)

    def call(server, cache, x, *position):
        specs = server.interface.inputs
        cache = cache if position else client.encrypt(cache, specs[0])
        cache, logits = running.timed(server, cache, client.encrypt(x, specs[1]), *position)
        return cache, client.decrypt(logits)

    return [functools.partial(call, program.bind(keys)) for program in (prompt, step)]


def main(arguments=None):
    parser = running.parser_for(__doc__, samples=64)
    parser.add_argument("--tokens", type=running.count, default=128, help="the length of a prompt")
    parser.add_argument("--generate", type=running.count, default=32, help="how many tokens to add to it")
    parser.add_argument("--layers", type=running.count, default=gpt2.LAYERS, help="run only the first few")
    options = running.parsed(parser, arguments)
    if (positions := options.tokens + options.generate) > 1024:
        parser.error("--tokens and --generate add up to at most 1024")
    (weights, tokenizer), tokens = gpt2.download(), options.tokens
    empty = gpt2.empty_cache(positions, min(options.layers, gpt2.LAYERS))
    samples, held_out = (
        [tokenizer.encode(text).ids[:positions] for text in texts(count, half, [positions // 2])]
        for half, count in enumerate((options.samples, options.inputs))
    )
    passages = [gpt2.embed(weights, ids) for ids in samples]
    prompts = [x[:tokens] for x in passages]
    paths = [options.program and options.program.with_suffix(f".{name}.fhe") for name in ("step", "prompt")]
    step = running.program_for(
        lambda: compile_step(weights, empty, passages, tokens, atol=options.atol),
        paths[0],
        (gpt2.prompt(weights, empty, prompts[0])[0], passages[0][tokens], tokens),
    )
    prompt = running.program_for(
        lambda: compile_prompt(weights, empty, prompts, step, atol=options.atol),
        paths[1],
        (empty, prompts[0]),
    )
    ours = map(running.simulated, (prompt, step)) if options.simulate else encrypted(prompt, step)
    ours, clear = list(ours), [functools.partial(jax.jit(f), weights) for f in (gpt2.prompt, gpt2.step)]

    def compared(ids):
        """Both models' logits, for as long as they have the same text."""
        runs = (
            generate(weights, *functions, empty, ids[:tokens], options.generate)
            for functions in (ours, clear)
        )
        pairs = []
        for got, wanted in zip(*runs, strict=True):
            pairs.append((got, np.asarray(wanted)))
            if got.argmax() != wanted.argmax():
                print(f"they part where the clear lead is {wanted.max() - wanted[got.argmax()]:.2g}")
                break
        print("...", repr(tokenizer.decode([*ids[:tokens][-8:], *(int(got.argmax()) for got, _ in pairs)])))
        return pairs

    runs = running.unless_refused(compared, [(ids,) for ids in held_out])
    got, wanted = map(np.array, zip(*(pair for _, pairs in runs for pair in pairs), strict=True))
    running.report(got, wanted)
    likeliest = np.take_along_axis(got - wanted, wanted.argsort()[:, -10:], 1)
    print(f"worst error of a lead, among the ten likeliest tokens: {np.ptp(likeliest, axis=1).max():.2g}")
    running.report_labels(got, wanted)
    return got, wanted


if __name__ == "__main__":
    main()
