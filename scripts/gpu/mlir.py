"""Parsing the MLIR module in which a compiled program keeps one of our kernels."""

import re
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

LINE = re.compile(r'(?:(%\w+)(?::\d+)? = )?"stable_mosaic_gpu\.([\w.]+)"\(([^)]*)\)(.*)')


@dataclass
class MlirOp:
    """One operation of a kernel, with those inside it."""

    name: str  # or the text, if it is inline assembly
    result: str | None = None
    operands: list[str] = field(default_factory=list)
    details: str = ""  # its attributes and its types
    children: list["MlirOp"] = field(default_factory=list)  # those of all its regions

    @property
    def operand_types(self) -> str:
        return self.details.rpartition(" : (")[2].partition(") -> ")[0]

    @property
    def result_type(self) -> str:
        return self.details.rpartition(") -> ")[2]

    def contains(self, part: str) -> bool:
        """Whether `part` is in the name of any operation inside this one."""
        return any(part in child.name or child.contains(part) for child in self.children)


def parse(quoted_bytecode: str) -> MlirOp:
    """The module, from its bytecode as the text of a program quotes it."""

    # The text is parsed, since MLIR's objects are a hundred times slower to walk when their
    # dialect is unknown.
    text = _disassemble(quoted_bytecode)
    open_ops = [MlirOp("module")]
    for line in map(str.strip, text.splitlines()):
        if found := LINE.match(line):
            result, name, operands, details = found.groups()
            if assembly := re.search(r'asm_string = "([^"]*)"', details):
                name = assembly[1].replace("\\0A", "").replace("\\09", "")
            op = MlirOp(name, result, re.findall(r"%\w+", operands), details)
            open_ops[-1].children.append(op)
            if details.endswith("({"):
                open_ops.append(op)
        elif line.startswith("})"):
            open_ops.pop()
    return open_ops[0]


def _disassemble(quoted_bytecode: str) -> str:
    def unescape(found: re.Match[bytes]) -> bytes:
        return b"\\" if found[1] == b"\\" else bytes.fromhex(found[1].decode())

    bytecode = re.sub(rb"\\(\\|[0-9A-F]{2})", unescape, quoted_bytecode.encode())
    with make_ir_context() as context:
        context.allow_unregistered_dialects = True
        return str(ir.Module.parse(bytecode))
