"""Two gloo ranks give one rank's logits and gradients. Run as a script, this file is one of the ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tcgen_ops
from tests.tiny import INPUT_IDS, distance, edit_config, edit_tensors, logits, stored_bytes, tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 102, "head_dim": 64}
ROTATION = {"type": "hadamard", "head_dim": 16, "apply": [{"targets": ["Linear"], "location": "input"}]}
CASES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, True),
    "phi3": ({}, False),
    "qwen3_moe": ({"moe_intermediate_size": 256}, False),
    "mixtral": ({}, False),
}


def outcome(model):
    embedded = torch.randn(*INPUT_IDS.shape, 256, generator=torch.Generator().manual_seed(0)).requires_grad_()
    model(inputs_embeds=embedded).logits.square().sum().backward()
    return {"logits": logits(model), "gradient": embedded.grad, "bytes": stored_bytes(model.model.layers)}


def test_two_ranks(tmp_path):
    expected = {}
    for name, (settings, quantize_head) in CASES.items():
        model = tcgen_ops.quantize_model(
            tiny_model(name, **SIZES | settings), method="rtn", quantize_head=quantize_head
        )
        model.save_pretrained(tmp_path / name)
        if name == "llama":
            edit_config(
                tmp_path / name,
                lambda c: c["quantization_config"].update(transform_config={"config_groups": {"r": ROTATION}}),
            )
            edit_tensors(
                tmp_path / name, lambda t: t.update({"model.layers.0.mlp.down_proj.pre_quant_scale": torch.rand(256)})
            )
        expected[name] = outcome(tcgen_ops.from_pretrained(tmp_path / name))

    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    common = os.environ | {
        "WORLD_SIZE": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": path,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, __file__, tmp_path]
    ranks = [subprocess.Popen(command, env=common | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        for name, found in torch.load(tmp_path / f"{rank}.pt").items():
            assert distance(found["logits"], expected[name]["logits"]) < 1e-4, name
            assert distance(found["gradient"], expected[name]["gradient"]) < 1e-4, name
            assert found["bytes"] < 0.6 * expected[name]["bytes"], name


if __name__ == "__main__":
    from transformers.distributed import DistributedConfig

    # transformers would put the ranks on GPUs under any CUDA build of torch, even with none to be seen.
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {}
    for name in CASES:
        model = tcgen_ops.from_pretrained(folder / name, distributed_config=DistributedConfig(tp_size=2))
        results[name] = outcome(model)
    with pytest.raises(ValueError, match="only its shard"):
        model.save_pretrained(folder / "saved")
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
