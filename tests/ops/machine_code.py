"""Reading the machine code that ptxas makes for Hopper."""

import re
import subprocess
import tempfile

from triton import knobs

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;")
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;|^(\.L\w+):", re.MULTILINE)
_SWIZZLE = re.compile(r"0x[48c]0000[0-9a-f]{2}0|-0x[37]ffff[0-9a-f]{2}0")
_PRODUCT = re.compile(r"[A-Z]GMMA\.64x(?P<columns>\d+)x\S+ R(?P<total>\d+), (?:R(?P<left>\d+))?")
_WRITE = re.compile(r"(?!ST|RED|BAR|WARPSYNC|NANOSLEEP)(?P<opcode>\S+) (?:P\w+, )?R(?P<first>\d+)")
_LITERAL = re.compile(r"\S*MOV\S* R\d+, (RZ, RZ, )?-?0x0*[1-9a-f]")


def disassembled(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def instructions(listing):
    return _INSTRUCTION.findall(listing)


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


def descriptors_unset_on_some_path(listing):
    """The wgmmas whose shared-memory descriptor is made on some of the paths to them, but not on all.

    ptxas can compute one ahead of a loop for use after it, and forget the path that skips the loop. A descriptor is
    known by its high word, which comes from a literal that holds its swizzle.
    """
    lines = [match[1] or match[2] for match in _LINE.finditer(listing)]
    labels = {line: i for i, line in enumerate(lines) if line.startswith(".L")}
    # At each line, the registers and stack slots that hold such a word on every path, and on any.
    states, pending = {0: (frozenset(), frozenset())}, {0}
    while pending:
        pending.remove(i := min(pending))
        always, sometimes = states[i]
        conditional, instruction = re.fullmatch(r"(@\S+ )?(.*)", lines[i]).groups()
        for written, sources in _flows(instruction):
            surely, maybe = (any(each in known or _SWIZZLE.fullmatch(each) for each in sources) for known in states[i])
            always = always | {written} if surely and not conditional else always if surely else always - {written}
            sometimes = sometimes | {written} if maybe else sometimes if conditional else sometimes - {written}
        following = [labels[label] for label in re.findall(r"^BRA.*\((\.L\w+)\)", instruction)]
        if conditional or not re.match(r"EXIT|BRA `|BPT", instruction):
            following.append(i + 1)
        for j in (j for j in following if j < len(lines)):
            old = states.get(j)
            states[j] = (always & old[0], sometimes | old[1]) if old else (always, sometimes)
            if states[j] != old:
                pending.add(j)
    used = {i: f"UR{int(match[1]) + 3}" for i in states if (match := re.search(r"gdesc\[UR(\d+)", lines[i]))}
    return [lines[i] for i, high in used.items() if high in states[i][1] - states[i][0]]


def _flows(instruction):
    """Each word that an instruction writes, with the words and literals that it is copied or summed from."""
    opcode, *operands = re.split(r",? ", instruction.replace(".reuse", ""))
    operands = [each for each in operands if not re.fullmatch(r"!?U?P[T\d]", each)]
    if not operands or not re.fullmatch(r"U?R\d+|\[R1(\+0x\w+)?\]", operands[0]) or opcode.startswith(("BAR", "RED")):
        return
    copies = re.match(r"U?(MOV|IADD|SEL)|IMAD\.(MOV|U32|X)|VIADD|R2UR|STL|LDL", opcode)
    for word in range(_registers_written(opcode)):
        yield _word(operands[0], word), [_word(each, word) for each in operands[1:] if copies]


def _word(operand, offset):
    if register := re.fullmatch(r"-?(U?R)(\d+)", operand):
        return f"{register[1]}{int(register[2]) + offset}"
    if slot := re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", operand):
        return f"stack {int(slot[1] or '0', 16) + 4 * offset}"
    return operand
