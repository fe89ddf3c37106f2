"""The attention kernels against the same operators on the CPU, and those against attention written out."""

import random

import pytest
import torch

from tcgen_ops.ops import attention
from tests.ops.test_fused import assert_rounds_alike, dtypes, on_gpu, random_heads

layers = pytest.mark.parametrize(
    "heads, kv_heads, head_dim, window, options",
    [
        (32, 8, 128, 0, {}),
        (9, 3, 64, 0, dict(normalized=True, sinks=9)),
        (2, 2, 64, 5, dict(rotated=16)),
        (44, 4, 128, 600, dict(normalized=True, sinks=44)),
        (4, 2, 128, 0, dict(rotated=96, softcap=50.0)),
        (3, 3, 96, 200, dict(normalized=True)),
        (4, 2, 256, 0, dict(softcap=2.0)),
        (7, 1, 256, 70, dict(normalized=True, plus_one=True)),
    ],
)


@pytest.mark.parametrize("window, options", [(0, dict(softcap=1.5)), (7, {}), (7, dict(sinks=4))])
def test_a_prompt_in_runs_is_attention_written_out(window, options, monkeypatch):
    monkeypatch.setattr(attention, "_RUN_QUERIES", 5)
    cache, qkv = random_heads(2, 2, 23, 8, torch.float32, **options), torch.randn(2, 23, 64)
    cache.cos.fill_(1), cache.sin.zero_()
    queries, keys, values = (x.unflatten(2, (-1, 8)).transpose(1, 2) for x in qkv.split([32, 16, 16], dim=2))
    scores = 0.4 * queries @ keys.repeat_interleave(2, dim=1).mT
    weights = (1.5 * (scores / 1.5).tanh() if cache.softcap else scores).exp().tril().triu(1 - (window or 23))
    total = weights.sum(-1, keepdim=True) + (0 if cache.sinks is None else cache.sinks.exp().view(4, 1, 1))
    expected = (weights / total @ values.repeat_interleave(2, dim=1)).transpose(1, 2).flatten(2)
    torch.testing.assert_close(attention.attend_prompt(qkv, cache, 0.4, window), expected)


def assert_same_cache(actual, expected):
    assert_rounds_alike(actual.keys.nan_to_num(7), expected.keys.nan_to_num(7))
    assert actual.values.cpu().nan_to_num(7).equal(expected.values.nan_to_num(7))


@pytest.mark.gpu
@dtypes
@layers
@pytest.mark.parametrize("tokens", [1, 37, 129, 900])
def test_prompt(dtype, heads, kv_heads, head_dim, window, options, tokens):
    batch = 1 if tokens > 200 else 2
    cache = random_heads(batch, kv_heads, tokens + 13, head_dim, dtype, **options)
    cache.keys[:] = cache.values[:] = torch.nan
    arguments = torch.randn(batch, tokens, (heads + 2 * kv_heads) * head_dim).to(dtype), cache, 0.1, window
    copies = on_gpu(arguments), on_gpu(arguments)
    expected = attention.attend_prompt(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        for given in copies:  # The second as on a card without Hopper's kernel.
            assert_rounds_alike(attention.attend_prompt(*given), expected, ulps=4)
            assert_same_cache(given[1], cache)
            patch.setattr(attention, "_is_hopper", lambda device: False)


@pytest.mark.gpu
@dtypes
@layers
@pytest.mark.parametrize(
    "places", [[0, 1, 15, 16, 17, 127, 128, 129, 300], [512, 513, 0, 256, 257], [2500], [1100, 40]]
)
def test_step(dtype, heads, kv_heads, head_dim, window, options, places):
    batch = len(places)
    cache = random_heads(batch, kv_heads, max(places) + 1, head_dim, dtype, **options)
    for row, place in enumerate(places):
        cache.keys[row, :, place:] = cache.values[row, :, place:] = torch.nan
    qkv = torch.randn(batch, 1, (heads + 2 * kv_heads) * head_dim).to(dtype)
    arguments = qkv, cache, torch.tensor(places), torch.zeros(batch, heads, dtype=torch.int32), 0.15, window
    given = on_gpu(arguments)
    actual = attention.attend_step(*given)
    assert_rounds_alike(actual, attention.attend_step(*arguments), ulps=4)
    assert_same_cache(given[1], cache)
    assert all(attention.attend_step(*given).equal(actual) for _ in range(20))
    assert not given[3].any()


@pytest.mark.gpu
@dtypes
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_random_sizes(dtype, head_dim):
    draw = random.Random(f"{dtype} {head_dim}")

    def size(bits):
        return round(2 ** draw.uniform(0, bits))

    for _ in range(3):
        kv_heads = size(2)
        heads = kv_heads * size(3)
        options = {name: draw.random() < 0.5 for name in ("normalized", "plus_one")}
        options |= dict(sinks=draw.choice([0, heads]), softcap=draw.choice([0.0, 3.0]))
        options["rotated"] = draw.choice([head_dim, 16 * draw.randint(1, head_dim // 16)])
        layer = heads, kv_heads, head_dim, draw.choice([0, size(9)]), options
        test_prompt(dtype, *layer, size(9))
        test_step(dtype, *layer, [size(11) - 1 for _ in range(size(3))])
