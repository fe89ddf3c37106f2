"""Writers that are killed at each step, and work that runs out of GPU memory."""

import gc
import shutil
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

import tcgen_ops
from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.cli import main
from tests.killing import killed_at
from tests.tiny import INPUT_IDS, contents, logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_the_quantizer_killed_at_any_step_loses_nothing(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(dense := tmp_path / "dense")
    out = tmp_path / "work" / "out"

    def quantize(source, folder, format):
        options = ["--format", format, "--method", "rtn", "--device", "cpu", "--overwrite"]
        return main(["quantize", str(source), str(folder), *options])

    old, new = tmp_path / "old", tmp_path / "new"
    assert quantize(dense, old, "mxfp4") == quantize(dense, new, "nvfp4") == 0
    for step in count():
        shutil.rmtree(out.parent, ignore_errors=True)
        shutil.copytree(old, out)
        if not killed_at(step, out.parent, lambda: quantize(dense, out, "nvfp4")):
            break
        assert not out.exists() or contents(out) in (contents(old), contents(new))
        # Even a run that fails clears up, and brings back a model that was moved aside.
        assert quantize(out.with_name("absent"), out, "nvfp4") == 1
        assert contents(out) in (contents(old), contents(new)) and list(out.parent.iterdir()) == [out], step
    assert step > 12 and contents(out) == contents(new)


@pytest.mark.parametrize("shard_size", ["40KB", "1GB"])
def test_a_save_killed_at_any_step_never_leaves_a_mix_of_two_models(shard_size, tmp_path):
    old, new = (tiny_model(num_hidden_layers=1, initializer_range=spread) for spread in (0.02, 0.1))
    expected = [logits(tcgen_ops.quantize_model(model, method="rtn")) for model in (old, new)]
    for step in count():
        old.save_pretrained(tmp_path, max_shard_size="40KB")
        if not killed_at(step, tmp_path, lambda: new.save_pretrained(tmp_path, max_shard_size=shard_size)):
            break
        try:
            assert any(map(logits(tcgen_ops.from_pretrained(tmp_path)).equal, expected)), step
        except (CheckpointError, FileNotFoundError) as error:
            assert "no config.json" in str(error) and shard_size == "40KB"
    assert step > 8


@contextmanager
def room_on_the_card(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def with_ever_more_room(work):
    """The result of `work`, which has run out of memory at several points on the way."""
    for failures in range(20):
        try:
            with room_on_the_card(int(2e6 * 1.7**failures)):
                result = work()
        except torch.OutOfMemoryError:
            continue
        assert failures
        return result
    pytest.fail("it never recovered")


@pytest.mark.gpu
def test_quantizing_loading_and_generating_carry_on_after_running_out_of_memory(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 16384, "head_dim": 128, "max_position_embeddings": 4096}
    tiny_model("llama", torch.float16, num_hidden_layers=1, **sizes).save_pretrained(tmp_path / "dense")
    model, undisturbed = (AutoModelForCausalLM.from_pretrained(tmp_path / "dense").cuda() for _ in range(2))
    with_ever_more_room(lambda: tcgen_ops.quantize_model(model)).save_pretrained(tmp_path / "saved")
    tcgen_ops.quantize_model(undisturbed)
    loaded = with_ever_more_room(lambda: tcgen_ops.from_pretrained(tmp_path / "saved", device_map="cuda"))
    assert logits(model).equal(logits(undisturbed)) and logits(loaded).equal(logits(model))

    prompt = INPUT_IDS.repeat(8, 100).cuda()
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 8, "do_sample": False}
    tokens = with_ever_more_room(lambda: loaded.generate(prompt, **options))
    assert tokens.equal(tcgen_ops.optimize(undisturbed).generate(prompt, **options))
