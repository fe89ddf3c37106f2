import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from tcgen_ops import FP4Linear, formats, quantize_model
from tcgen_ops.quantize import Result
from tcgen_ops.quantize.methods import round_to_nearest


def mlp():
    return nn.Sequential(nn.Linear(50, 33), nn.ReLU(), nn.Sequential(nn.Linear(33, 8, bias=False), nn.Linear(8, 3)))


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, FP4Linear)]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_any_module_gets_the_reference_weights(format, device):
    model = mlp().to(device)
    reference = copy.deepcopy(model)
    for layer in reference.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = formats.quantize(layer.weight, format).dequantize()
    assert quantize_model(model, format, 16, method="rtn") is model
    assert packed_names(model) == ["0", "2.0", "2.1"]
    assert model[0].dequantize().equal(reference[0].weight)
    x = torch.randn(5, 50, device=device)
    torch.testing.assert_close(model(x), reference(x), atol=2e-2 if device == "cuda" else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ignore", "packed"),
    [(["2"], ["0"]), ("2.1", ["0", "2.0"]), (["2.*"], ["0"]), (["0"], ["2.1"]), ([r"re:\d\.0"], ["0", "2.1"])],
)
def test_ignore(ignore, packed):
    model = quantize_model(mlp(), ignore=ignore)
    assert packed_names(model) == packed
    assert set(model.fp4_skipped) == {"0", "2.0", "2.1"} - set(packed)


def test_ignore_matches_whole_parts_and_reports_typing_errors(caplog):
    model = nn.ModuleDict({"layer3": nn.Linear(16, 16), "layer30": nn.Linear(16, 16)})
    assert packed_names(quantize_model(model, ignore=["layer3", "lyaer"])) == ["layer30"]
    assert "'lyaer' matches no module" in caplog.text


def test_layers_that_would_change_their_meaning_are_left_with_a_reason(caplog):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = {name: nn.Linear(16, 16) for name in ("plain", "tied", "hooked")}
    model = nn.ModuleDict(layers | {"own": Scaled(16, 16), "embed": nn.Embedding(16, 16)})
    model["attention"] = nn.MultiheadAttention(16, 2)
    model["tied"].weight = model["embed"].weight
    model["hooked"].register_forward_hook(lambda *_: None)
    model["again"] = model["plain"]
    quantize_model(model)
    assert packed_names(model) == ["plain"] and model["again"] is model["plain"]
    words = {"tied": "shares", "hooked": "hooks", "own": "Scaled", "attention.out_proj": "MultiheadAttention"}
    assert model.fp4_skipped.keys() == words.keys()
    assert all(word in model.fp4_skipped[name] and word in caplog.text for name, word in words.items())


def test_siblings_share_a_tensor_scale():
    model = nn.ModuleDict({name: nn.Linear(32, 16) for name in ("q_proj", "k_proj", "v_proj", "o_proj")})
    model["k_proj"].weight.data *= 4
    scales = [float(layer.state_dict()["weight_global_scale"]) for layer in quantize_model(model).values()]
    assert scales[0] == scales[1] == scales[2] != scales[3]


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_a_bad_weight_is_named_and_changes_nothing(bad):
    model = mlp()
    model[2][1].weight.data[0, 0] = float(bad)
    with pytest.raises(ValueError, match=rf"(?i)2\.1: .*{bad}"):
        quantize_model(model)
    assert not packed_names(model)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: quantize_model(mlp()), {}, "already quantized"),
        (lambda: mlp().to("meta"), {}, "meta device"),
        (lambda: nn.Linear(16, 16), {}, "from_linear"),
        (nn.ReLU, {}, "no linear layer"),
        (mlp, {"format": "int4"}, "int4"),
        (mlp, {"activation_bits": 6}, "4, 8 or 16"),
        (mlp, {"method": "magic"}, "magic"),
        (mlp, {"ignore": ["re:("]}, "regular expression"),
        (mlp, {"ignore": [nn.Linear]}, "ignore takes names"),
    ],
)
def test_bad_requests(make, options, message):
    model = make()
    with pytest.raises((ValueError, TypeError), match=message):
        quantize_model(model, **options)


def test_a_method_may_change_other_parameters_but_must_cover_the_job():
    def method(job):
        yield from round_to_nearest(job)
        yield Result({}, tensors={"0.bias": job.read_tensor("0.bias") * 0 + 7})

    assert quantize_model(mlp(), method=method)[0].bias.eq(7).all()
    with pytest.raises(RuntimeError, match="no weights for 0"):
        quantize_model(mlp(), method=lambda job: [])


def test_a_methods_unsound_weights_are_refused():
    def method(job):
        for result in round_to_nearest(job):
            next(iter(result.weights.values())).scales.fill_(0x7F)
            yield result

    with pytest.raises(ValueError, match="NaN or negative"):
        quantize_model(mlp(), method=method)


def test_plain_pytorch_use_imports_no_transformers_and_starts_no_cuda():
    script = (
        "import sys, torch, tcgen_ops; tcgen_ops.quantize_model(torch.nn.Sequential(torch.nn.Linear(16, 16)));"
        "assert not {'transformers', 'torch._dynamo'} & set(sys.modules) and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
