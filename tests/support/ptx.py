"""Reads compiled PTX back against the inline blocks that it was made from."""

import collections
import re

_REGISTER = r"%[a-z]+\d+"
_WRITES_NOTHING = ("st.", "cp.", "prefetch", "mbarrier", "bra", "bar", "trap", "fence", ".reg")


def _skeleton(code, operand):
    return " ".join(re.sub(operand, "#", code).split())


def _hazards(code, result_count):
    """The pairs `(result, operand)` in which the result is written before the operand's last use."""
    written, pairs = set(), set()
    for statement in re.sub(r"/\*.*?\*/", "", code.strip()[1:-1]).split(";"):
        numbers = [int(number) for number in re.findall(r"\$(\d+)", statement)]
        pairs |= {(result, number) for result in written for number in numbers if number >= result_count}
        if not re.sub(r"^\s*@\S+", "", statement).strip().startswith(_WRITES_NOTHING):
            written |= {number for number in numbers if number < result_count}
    return pairs


def clobbered(ptx, instructions):
    """Returns the asm blocks that overwrite an operand they still need, and how many blocks had the chance to."""
    templates = collections.defaultdict(list)
    for code, result_count in {(i.code, len(i.results)) for i in instructions}:
        numbers = [int(number) for number in re.findall(r"\$(\d+)", code)]
        templates[_skeleton(code, r"\$\d+")].append((numbers, _hazards(code, result_count)))

    faulty, exposed = [], 0
    for block in re.findall(r"// begin inline asm(.*?)// end inline asm", ptx, re.DOTALL):
        registers, readings = re.findall(_REGISTER, block), []
        for numbers, hazards in templates[_skeleton(block, _REGISTER)]:
            given = dict(zip(numbers, registers, strict=True))
            if [given[number] for number in numbers] == registers:
                readings.append([given[result] == given[operand] for result, operand in hazards])
        assert readings or _is_mosaics(block), f"no instruction matches {block}"
        exposed += any(readings)
        if readings and all(map(any, readings)):
            faulty.append(block.strip())
    return faulty, exposed


def _is_mosaics(block):
    """Ours are wrapped in braces. Mosaic GPU's prologue has a few blocks of its own."""
    return not block.strip().startswith("{ ")
