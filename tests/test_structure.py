"""The source keeps to the layout in docs/contributing.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = ["formats", "ops", "nn", "quantize", "checkpoint", "hf", "cli"]


def test_imports_point_one_way_and_only_hf_imports_transformers():
    for level, layer in enumerate(LAYERS):
        for path in [*ROOT.glob(f"tcgen_ops/{layer}/**/*.py"), *ROOT.glob(f"tcgen_ops/{layer}.py")]:
            source = path.read_text(encoding="utf-8")
            found = re.findall(r"^\s*(?:from|import) tcgen_ops(?:\.(\w+)| import (.+))", source, re.MULTILINE)
            assert {name for names in found for name in "".join(names).split(", ")} <= {*LAYERS[: level + 1]}, path
            assert layer == "hf" or not re.search(r"^(from|import) transformers", source, re.MULTILINE), path


def test_only_the_bindings_see_torch():
    users = {path.parent.name for path in ROOT.glob("csrc/*/*") if b"#include <torch" in path.read_bytes()}
    assert users == {"bindings"}
