"""Reading the machine code that ptxas makes for Hopper."""

import re
import subprocess
import tempfile

from triton import knobs

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;")
_PRODUCT = re.compile(r"[A-Z]GMMA\.64x(?P<columns>\d+)x\S+ R(?P<total>\d+), (?:R(?P<left>\d+))?")
_WRITE = re.compile(r"(?!ST|RED|BAR|WARPSYNC|NANOSLEEP)(?P<opcode>\S+) (?:P\w+, )?R(?P<first>\d+)")
_LITERAL = re.compile(r"\S*MOV\S* R\d+, (RZ, RZ, )?-?0x0*[1-9a-f]")


def instructions(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return _INSTRUCTION.findall(text)


def left_operand_sources(code):
    """For each register of a wgmma's left operand, the last instruction above it that wrote there, or ""."""
    writers = {}
    for instruction in code:
        if product := _PRODUCT.match(instruction):
            if product["left"]:
                yield from (writers.get(int(product["left"]) + word, "") for word in range(4))
            first, count = int(product["total"]), int(product["columns"]) // 2
        elif write := _WRITE.match(instruction):
            first, count = int(write["first"]), _registers_written(write["opcode"])
        else:
            continue
        writers |= dict.fromkeys(range(first, first + count), instruction)


def is_suspect(source):
    """ptxas can set a literal word too late for one of the wgmmas that share it, which then reads what was there."""
    return not source or bool(_LITERAL.match(source))


def _registers_written(opcode):
    if re.search(r"\.128|^LDSM.*\.4$", opcode):
        return 4
    return 2 if re.search(r"\.64|WIDE|^CS2R$|^LDSM.*\.2$", opcode) else 1
