"""Fails if a file under src/ includes one from a folder that is not below its own."""

import re
import sys
from pathlib import Path

# From the top down. A folder that is not listed counts as the nearest one around it that is.
LAYERS = """
    bindings plan train sampler engine checkpoint selftest runtime distributed
    backends/cuda backends/cpu backends/aten backends/reference backends
    backends/cuda/kernels backends/cpu/kernels/simd backends/cpu/kernels
    objectives compiler models hlo passes schedule ops batch graph channel trace base
""".split()  # noqa: SIM905
SOURCES = Path(__file__).resolve().parents[1] / "src"


def depth(file: Path) -> int:
    for folder in map(str, file.parents):
        if folder in LAYERS:
            return LAYERS.index(folder)
    sys.exit(f"src/{file.parent} needs a place in scripts/layers.py")


def upward_includes(file: Path) -> list[str]:
    own = depth(file.relative_to(SOURCES))
    targets = (
        next((path for path in (file.parent / name, SOURCES / name) if path.exists()), None)
        for name in re.findall(r'#\s*include\s*["<](.*?)[">]', file.read_text())
    )
    return [
        f"{file} includes {target}, which is above it"
        for target in targets
        if target and target.is_file() and depth(target.resolve().relative_to(SOURCES)) < own
    ]


if __name__ == "__main__":
    files = (file for file in SOURCES.rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh"))
    sys.exit("\n".join(fault for file in files for fault in upward_includes(file)) or 0)
