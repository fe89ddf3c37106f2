"""Turns PTX for Blackwell into PTX for an H100, with calls to model/instructions.cu in place of what it lacks.

Everything else stays as the compiler wrote it. An instruction that is neither modelled nor an H100's is an error.
"""

import re
from itertools import count

_STATEMENT = re.compile(
    r"(?<![\w.$%])(?:@(?P<guard>!?[%\w]+)\s+)?"
    r"(?P<opcode>(?:tcgen05|mbarrier|cp\.async\.bulk|mma|cvt|mul|setmaxnreg|griddepcontrol|clusterlaunchcontrol)"
    r"\.[\w.:]+)"
    r"(?P<operands>[^;]*);"
)
_NEEDS_A_RULE = re.compile(r"tcgen05|clusterlaunchcontrol|cta_group|block_scale|e2m1|ue8m0|mbarrier\.(try|test)_wait")
_GROUP = r"\.cta_group::([12])"
_RULES = []


class UnknownInstruction(ValueError):
    pass


def _rule(pattern):
    return lambda function: _RULES.append((re.compile(pattern), function))


def _split(text):
    """The comma-separated operands, each bracketed list as one."""
    return [part.strip() for part in re.findall(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+)", text.strip())]


def _items(operand):
    return _split(operand[1:-1]) if operand[0] in "[{" else [operand]


class _Code:
    """The statements that replace one instruction."""

    def __init__(self):
        self.lines = []
        self._names = count()

    def add(self, line):
        self.lines.append(line + ";")

    def register(self, kind="b32"):
        name = f"model_r{next(self._names)}"
        self.add(f".reg .{kind} {name}")
        return name

    def word(self, operand):
        """A 32-bit register with an operand's value, or with the address that it names."""
        base, _, offset = (part.strip() for part in str(operand).strip("[]{} ").partition("+"))
        result = self.register()
        move = "cvt.u32.u64" if base.startswith("%rd") else "cvt.u32.u16" if base.startswith("%rs") else "mov.b32"
        self.add(f"{move} {result}, {base}")
        if offset:
            self.add(f"add.s32 {result}, {result}, {offset}")
        return result

    def call(self, function, *arguments, results=0):
        """Calls `model_<function>`. An argument in a tuple has 64 bits. Returns registers with the results."""
        outputs = [self.register() for _ in range(results)]
        values = [(64, value[0]) if isinstance(value, tuple) else (32, self.word(value)) for value in arguments]
        self.lines.append("{")
        for index, (bits, value) in enumerate(values):
            self.add(f".param .b{bits} model_p{index}; st.param.b{bits} [model_p{index}], {value}")
        if results:
            self.add(".param .b32 model_out" if results == 1 else ".param .align 16 .b8 model_out[16]")
        names = ", ".join(f"model_p{index}" for index in range(len(values)))
        self.add(f"call {'(model_out), ' if results else ''}model_{function}, ({names})")
        for index, output in enumerate(outputs):
            self.add(f"ld.param.b32 {output}, [model_out+{4 * index}]")
        self.lines.append("}")
        return outputs


@_rule(rf"tcgen05\.alloc{_GROUP}\.sync\.aligned\.shared::cta\.b32")
def _(code, match, slot, columns):
    code.call("alloc", match[1], slot, columns)


@_rule(rf"tcgen05\.dealloc{_GROUP}\.sync\.aligned\.b32")
def _(code, match, address, columns):
    code.call("dealloc", match[1], address, columns)


@_rule(rf"tcgen05\.relinquish_alloc_permit{_GROUP}\.sync\.aligned")
def _(code, match):
    code.call("relinquish")


@_rule(r"tcgen05\.(ld|st)\.sync\.aligned\.(?:32x(32)|16x(128|256))b\.x\d+\.b32")
def _(code, match, first, second):
    stores, bits = match[1] == "st", match[2] or match[3]
    address, registers = (first, second) if stores else (second, first)
    address, registers = code.word(address), _items(registers)
    code.call("access", address, bits, len(registers), int(stores))
    for index, register in enumerate(registers):
        if stores:
            code.call("st", address, bits, index, register)
        else:
            code.add(f"mov.b32 {register}, {code.call('ld', address, bits, index, results=1)[0]}")


@_rule(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _(code, match):
    code.call("wait_access", int(match[1] == "st"))


@_rule(r"tcgen05\.fence::(before|after)_thread_sync|setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _(code, match, *registers):
    """The fences assemble to nothing, and a kernel that makes calls cannot trade registers."""


@_rule(rf"tcgen05\.cp{_GROUP}\.32x128b\.warpx4")
def _(code, match, address, source):
    code.call("cp", match[1], address, (source,))


@_rule(
    rf"tcgen05\.mma{_GROUP}\.kind::"
    r"(?:mxf4nvf4\.block_scale\.(block16|scale_vec::4X)|mxf4(?:nvf4)?\.block_scale\.(?:block32|scale_vec::2X))"
)
def _(code, match, d, a, b, instruction, a_scales, b_scales, accumulates):
    flag = code.register()
    code.add(f"selp.b32 {flag}, 1, 0, {accumulates}")
    code.call("mma", match[1], 16 if match[2] else 32, d, (a,), (b,), instruction, a_scales, b_scales, flag)


@_rule(rf"tcgen05\.commit{_GROUP}\.mbarrier::arrive::one(?:\.shared::cluster)?(\.multicast::cluster)?\.b64")
def _(code, match, barrier, mask=0):
    code.call("commit", match[1], barrier, int(bool(match[2])), mask)


@_rule(r"mbarrier\.(?:try|test)_wait\.parity\.shared(?:::cta)?\.b64")
def _(code, match, done, barrier, parity, time_limit=None):
    code.add(f"setp.ne.b32 {done}, {code.call('try_wait', barrier, parity, results=1)[0]}, 0")


@_rule(r"cp\.async\.bulk\.shared::cta\.global\.mbarrier::complete_tx::bytes")
def _(code, match, *operands):
    code.call("before_load", operands[0])
    code.add(f"{match[0]} {', '.join(operands)}")


@_rule(
    rf"(cp\.async\.bulk\.tensor\.\dd)(?:{_GROUP})?(\.shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes)"
    r"(\.multicast::cluster)?(\.L2::cache_hint)?"
)
def _(code, match, destination, source, barrier, *rest):
    name, group, spaces, multicast, hint = match.groups("")
    tensor_map, coordinates = _items(source)
    inner, *outer = _items(coordinates)
    code.call("before_load", destination)
    inner = code.call("inner_coordinate", (tensor_map,), inner, results=1)[0]
    source = f"[{tensor_map}, {{{', '.join([inner, *outer])}}}]"
    if group != "2":
        code.add(f"{name}{spaces}{multicast}{hint} {', '.join([destination, source, barrier, *rest])}")
        return
    spare = code.call("begin_pair_load", (tensor_map,), results=1)[0]
    code.add(f"{name}{spaces} {destination}, {source}, [{spare}]")
    code.call("end_pair_load", (tensor_map,), destination, barrier, int(bool(multicast)), rest[0] if multicast else 0)


@_rule(r"griddepcontrol\.launch_dependents")
def _(code, match):
    code.add(match[0])
    code.call("launched_dependents")


@_rule(
    r"mma\.sync\.aligned\.m16n8k64\.row\.col\.kind::(?:mxf4nvf4\.block_scale\.scale_vec::(4X)\.f32\.e2m1\.e2m1\.f32\.ue4m3"
    r"|mxf4(?:nvf4)?\.block_scale\.scale_vec::2X\.f32\.e2m1\.e2m1\.f32\.ue8m0)"
)
def _(code, match, d, *sources):
    arguments = [item for operand in sources for item in _items(operand)]
    results = code.call("mma_sync", 16 if match[1] else 32, *arguments, results=4)
    for register, result in zip(_items(d), results, strict=True):
        code.add(f"mov.b32 {register}, {result}")


@_rule(r"cvt\.rn\.satfinite\.e2m1x2\.f32")
def _(code, match, byte, high, low):
    code.add(f"cvt.u8.u32 {byte}, {code.call('cvt_e2m1x2', high, low, results=1)[0]}")


@_rule(r"mul\.rn\.f32x2")
def _(code, match, product, first, second):
    a_low, a_high, b_low, b_high = (code.register() for _ in range(4))
    code.add(f"mov.b64 {{{a_low}, {a_high}}}, {first}")
    code.add(f"mov.b64 {{{b_low}, {b_high}}}, {second}")
    code.add(f"mul.rn.f32 {a_low}, {a_low}, {b_low}")
    code.add(f"mul.rn.f32 {a_high}, {a_high}, {b_high}")
    code.add(f"mov.b64 {product}, {{{a_low}, {a_high}}}")


def _replace(statement, labels):
    opcode = statement["opcode"]
    for pattern, rule in _RULES:
        if match := pattern.fullmatch(opcode):
            code = _Code()
            rule(code, match, *_split(statement["operands"]))
            if guard := statement["guard"]:
                label = f"model_skip{next(labels)}"
                code.lines = [
                    f"@{guard[1:] if guard[0] == '!' else '!' + guard} bra {label};",
                    *code.lines,
                    label + ":",
                ]
            return "\n".join(["{", *code.lines, "}"])
    if _NEEDS_A_RULE.search(opcode):
        raise UnknownInstruction(f"the model has no rule for {opcode}")
    return statement[0]


def _body(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    return ptx[re.search(r"\.address_size 64", ptx).end() :]


def rewrite(kernel_ptx, model_ptx):
    """One sm_90a module that holds the model and the kernels."""
    labels = count()
    kernels = _STATEMENT.sub(lambda statement: _replace(statement, labels), _body(kernel_ptx))
    # Private functions are dropped where nothing calls them.
    model = re.sub(r"\.(visible|weak) \.func", ".func", _body(model_ptx)).replace("$str", "$model_str")
    version = re.search(r"\.version \S+", model_ptx)[0]
    return f"{version}\n.target sm_90a\n.address_size 64\n{model}{kernels}"
