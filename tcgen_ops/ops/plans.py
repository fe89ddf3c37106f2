"""Which kernel runs a shape, and why. The choice itself is made in csrc/dispatch."""

from dataclasses import astuple, dataclass, replace

import torch

from tcgen_ops.formats import Format, get_format
from tcgen_ops.ops import first_use
from tcgen_ops.ops.convert import NATIVE_DTYPES
from tcgen_ops.ops.library import BUILT_CARDS, PATH, WITH_CUDA, native


@dataclass(frozen=True)
class Card:
    """The facts that the choice rests on; csrc/dispatch/plan.h explains them."""

    sm: int
    code_sm: int
    native: bool
    sms: int
    smem_bytes: int
    memory_gb_per_s: int
    clock_mhz: int
    cluster_sms: tuple[int, ...]
    trusts_fp4: bool = True

    @property
    def has_fp4(self) -> bool:
        """Whether the build holds FP4 x FP4 kernels for this card."""
        return self.native and self.sm >= 100


@dataclass(frozen=True)
class Plan:
    name: str
    """The kernel and its tiling, as `ops.run_plan` takes them."""
    activation_bits: int = 16
    scratch_bytes: int = 0
    microseconds: float | None = None
    """The cost model's estimate."""
    reason: str = ""

    @property
    def kernel(self) -> str:
        return self.name.split()[0]


def build_info() -> dict[str, str | list[str]]:
    return {"library": str(PATH), "targets": [f"sm_{sm}" for sm in BUILT_CARDS]}


def card(device: torch.device | str | int = "cuda") -> Card:
    """The first call for a Blackwell card waits for the verdict on its FP4 x FP4 kernels."""
    index = torch.device(device).index
    index = torch.cuda.current_device() if index is None else index
    sm, code_sm, is_native, sms, smem_bytes, memory, clock, *clusters, _ = native.card(index)
    found = Card(sm, code_sm, bool(is_native), sms, smem_bytes, memory, clock, tuple(clusters))
    return replace(found, trusts_fp4=first_use.settle(index).passed) if found.has_fp4 else found


def prepare(tiles: torch.Tensor) -> None:
    """Gets a card's first-use check over with when weights arrive on it, so that no forward pass has to wait."""
    if tiles.is_cuda and WITH_CUDA and torch.cuda.is_initialized():
        card(tiles.device)


def candidates(
    card: Card,
    format: str | Format,
    dtype: torch.dtype,
    activation_bits: int,
    m: int,
    n: int,
    k: int,
    experts: int = 0,
    gated: bool = False,
) -> list[Plan]:
    """Every plan that can run `[m, k] x [n, k]` on `card`, the chosen one first."""
    *facts, clusters, trusts_fp4 = astuple(card)
    lines = native.plans(
        list(map(int, [*facts, *clusters, trusts_fp4])),
        get_format(format).name,
        dtype,
        activation_bits,
        m,
        n,
        k,
        experts,
        gated,
    )
    fields = (line.split(",") for line in lines.splitlines())
    plans = [Plan(name, int(bits), int(scratch), float(time)) for name, bits, scratch, time in fields]
    return sorted(plans, key=lambda plan: plan.microseconds or 0.0)


def choose(
    where: Card | torch.device, format: str | Format, dtype: torch.dtype, activation_bits: int, m: int, n: int, k: int
) -> Plan:
    """The plan that `ops.linear` runs on a device, or would run on a card."""
    if dtype not in NATIVE_DTYPES:
        return Plan("torch", reason=f"there is no kernel for {dtype}")
    if isinstance(where, torch.device):
        if where.type == "cpu":
            return Plan(f"cpu {native.cpu_instruction_set()}", reason="a CPU keeps the input as it is")
        if where.type != "cuda" or not WITH_CUDA:
            return Plan("torch", reason=f"this build has no kernel for {where.type} devices")
        where = card(where)
    if dtype == torch.float32 and activation_bits < 16:
        dtype = torch.bfloat16
    plans = candidates(where, format, dtype, activation_bits, max(m, 1), max(n, 1), max(k, 1))
    if not plans:
        return Plan("torch", reason=f"the code for sm_{where.code_sm} has no kernel for {dtype}")
    best = plans[0]
    reason = f"least estimated time, {best.microseconds:.1f} us"
    if rival := next((plan for plan in plans if plan.kernel != best.kernel), None):
        reason += f" ({rival.kernel}: {rival.microseconds:.1f} us)"
    if not where.native:
        reason += f"; sm_{where.sm} is not among the build's targets, so only weight-only kernels run"
    elif not where.trusts_fp4:
        reason += "; the FP4 x FP4 kernels did not pass their check on this card"
    return replace(best, reason=reason)
