"""Prints what the CUDA module's machine code shows without a GPU: registers and access widths.

It needs cuobjdump and nvdisasm on the path. A row is the worst of a kernel's element types.
"""

import argparse
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tool import run


@dataclass
class Kernel:
    registers: int = 0
    local_bytes: int = 0
    widest: dict[str, list[int]] = field(default_factory=lambda: {"LDG": [], "STG": []})


def short_name(mangled: str) -> str:
    """A mangled name follows its length."""
    for found in re.finditer(r"(?=(\d{1,2})([a-z_]+_kernel))", mangled):
        if int(found[1]) == len(found[2]):
            return found[2].removesuffix("_kernel")
    return mangled


def access_bits(suffixes: str) -> int:
    width = re.search(r"\.[US]?(8|16|64|128)\b", suffixes)
    return int(width[1]) if width else 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("--arch", default="sm_90")
    options = parser.parse_args()

    def dump(part: str) -> str:
        return run(["cuobjdump", part, "-arch", options.arch, options.module], Path.cwd())

    kernels: dict[str, Kernel] = defaultdict(Kernel)
    usage = r"Function (\S+):\s+REG:(\d+) STACK:(\d+)"
    for name, registers, stack in re.findall(usage, dump("-res-usage")):
        kernel = kernels[short_name(name)]
        kernel.registers = max(kernel.registers, int(registers))
        kernel.local_bytes = max(kernel.local_bytes, int(stack))
    for code in dump("-sass").split("Function : ")[1:]:
        for operation, widths in kernels[short_name(code.split()[0])].widest.items():
            widths.append(
                max(map(access_bits, re.findall(rf"\b{operation}(\S*)", code)), default=0)
            )

    print("| Kernel | Registers | Stack, bytes | Widest load, bits | Widest store, bits |")
    print("|---" * 5 + "|")
    for name, kernel in sorted(kernels.items()):
        load, store = map(min, kernel.widest.values())
        print(f"| {name} | {kernel.registers} | {kernel.local_bytes} | {load} | {store} |")


if __name__ == "__main__":
    main()
