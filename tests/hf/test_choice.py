"""The choice of tokens against transformers' processors and torch's sampling."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tcgen_ops.hf.generation import choice
from tcgen_ops.ops import sampling

# How a row looks: its spread, its offset, the dtype whose rounding makes ties, and the share that is masked.
ROWS = st.tuples(
    st.sampled_from([0, 1e-3, 1, 4, 60]),
    st.sampled_from([0, -300, 25]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e5m2]),
    st.sampled_from([0, 0.5, 0.9999]),
)
WIDTHS = st.sampled_from([1, 7, 101, 3072, 3073, 16385, 50257, 151936, 262208])


def random_scores(rows, width, device):
    generator, made = torch.Generator().manual_seed(width + len(rows)), []
    for spread, offset, dtype, masked in rows:
        row = (torch.randn(width, generator=generator) * spread + offset).to(dtype).float()
        hidden = torch.rand(width, generator=generator) < masked
        hidden[width // 2] = False
        made.append(row.masked_fill(hidden, -torch.inf))
    return torch.stack(made).to(device)


def nucleus(scores, top_p):
    """transformers' top-p, in float64 and with a sort that is sure to be stable."""
    ordered, order = scores.double().sort(stable=True)
    cut = ordered.softmax(-1).cumsum(-1) <= 1 - top_p
    cut[:, -1] = False
    return scores.masked_fill(cut.scatter(1, order, cut), -torch.inf)


@pytest.mark.gpu
@settings(max_examples=300)
@given(
    st.lists(ROWS, min_size=1, max_size=3),
    WIDTHS,
    st.sampled_from([0, 1, 20, 50, 1024, 1025, 40000]),
    st.sampled_from([0.0, 0.0123457, 0.5012347, 0.9012347, 0.9991237, 1.0]),
)
def test_truncation_keeps_the_same_tokens(rows, width, top_k, top_p):
    scores = random_scores(rows, width, "cuda")
    actual = sampling.truncate(scores, min(top_k, width), top_p)
    expected = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    assert actual.equal(nucleus(expected, top_p) if top_p < 1 else expected)


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [0, 5])
def test_truncation_of_unusual_rows(top_k):
    scores = torch.randn(5000, 5, device="cuda").T
    scores[0], scores[1, 77], scores[2, 4000], scores[3], scores[3, ::2] = -torch.inf, -torch.nan, torch.inf, 0.0, -0.0
    scores[4] = scores[4].sort().values
    actual = sampling.truncate(scores, top_k, 0.5001)
    assert actual[0].isneginf().all() and actual[1, 77].isnan() and actual[2, 4000].isposinf()
    assert actual[3].isfinite().equal(torch.arange(5000, device="cuda") >= 2499)
    assert actual[4:].equal(nucleus(TopKLogitsWarper(top_k or 5000)(None, scores[4:]), 0.5001))
    with pytest.raises(RuntimeError, match="top_p from 0 to 1"):
        sampling.truncate(scores, top_k, 1.5)


class OwnTopK(TopKLogitsWarper):
    def __call__(self, ids, scores):
        return -super().__call__(ids, -scores).clamp(min=-9)


PROCESSORS = [
    TopKLogitsWarper(20),
    TopKLogitsWarper(10**10),
    TopKLogitsWarper(2, min_tokens_to_keep=9),
    TopKLogitsWarper(7, filter_value=-3.0),
    OwnTopK(30),
    TopPLogitsWarper(0.8123),
    TopPLogitsWarper(0.1123, min_tokens_to_keep=5),
    TemperatureLogitsWarper(0.6),
    lambda ids, scores: scores.double(),
]


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(PROCESSORS), max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.integers(1, 2),
)
def test_processors_in_any_order_give_the_same_scores(device, processors, rounding, rows):
    scores = random_scores([(4, 0, rounding, 0)] * rows, 5003, device)
    assert choice.fuse_truncation(processors)(None, scores).equal(LogitsProcessorList(processors)(None, scores))


def test_top_k_and_top_p_become_one_step():
    usual = [TemperatureLogitsWarper(0.6), TopKLogitsWarper(50), TopPLogitsWarper(0.9)]
    temperature, truncation = choice.fuse_truncation(usual)
    assert [temperature, *truncation.stock] == usual


@settings(max_examples=20)
@given(st.sampled_from([1, 101, 96, 512]), st.integers(0, 100))
def test_the_first_of_the_best_scores_wins(device, vocabulary, seed):
    values = torch.tensor([-torch.inf, 0, 1, 2, torch.nan][: 1 + seed % 5], device=device)
    scores = values[torch.randint(len(values), (3, vocabulary), generator=torch.Generator().manual_seed(seed))]
    assert choice.best(scores).equal(scores.argmax(1))


@given(st.lists(ROWS, min_size=1, max_size=4), WIDTHS, st.integers(0, 1000))
def test_a_draw_is_torchs_for_the_same_seed(device, rows, width, seed):
    scores, seen = random_scores(rows, width, device), []
    for draw in choice.draw, lambda scores: torch.multinomial(scores.softmax(-1), 1)[:, 0]:
        torch.manual_seed(seed)
        seen.append((draw(scores).tolist(), float(torch.rand((), device=device))))
    assert seen[0] == seen[1]


# On a GPU this is an assertion on the device, as in the stock loop, which no process survives.
@pytest.mark.parametrize("row", [[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf]])
def test_scores_that_are_no_distribution_are_refused(row):
    with pytest.raises(RuntimeError, match="cannot sample"):
        choice.draw(torch.tensor([[1.0, 2.0], row]))
