"""Runs the manual's Python examples, each page's in order. A block fenced as `py` is a fragment, and is left out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tcgen_ops
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("smollm")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def test_the_torchrun_example_gives_one_ranks_tokens(tmp_path):
    if torch.version.cuda and torch.cuda.device_count() < 2:
        pytest.skip("under a CUDA build of torch, transformers wants a card for each rank")
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    command, script = re.search(r"`torchrun ([^`]+)`:\n\n```py\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / "script.py").write_text(script)
    model = tcgen_ops.quantize_model(tiny_model(vocab_size=102), activation_bits=16)
    model.save_pretrained(tmp_path / "FOLDER")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([*torchrun, *command.split()], cwd=tmp_path, env=environment, timeout=300)
    expected = model.generate(torch.tensor([[1, 5, 9]]), max_new_tokens=8, do_sample=False)
    assert str(expected.tolist()) in printed.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target
