"""Runs clang-tidy on every C++ file of a configured build: tidy.py BUILD_FOLDER JOBS [FOLDER...]

Reading the headers takes nearly all of its time, so the files of a folder are checked as one. If
their private names clash, they are checked in halves.
"""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def lend_omp_header(compiler: str, folder: Path) -> None:
    """clang-tidy's wheel has no omp.h. The compiler's other headers must stay out of its sight."""
    header = subprocess.check_output([compiler, "-print-file-name=include/omp.h"], text=True)
    (folder / "omp.h").write_text(f'#include "{header.strip()}"\n')


def find_batches(build: Path) -> dict[tuple[Path, tuple[str, ...]], list[Path]]:
    """By folder and the command that compiles them."""
    # The SIMD kernels are compiled once for each instruction set. One look at each is enough,
    # and one more for each way of multiplying in bf16.
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {
        (Path(entry["file"]), *re.findall(r"-DTREADLE_(?:BF16|AMX)", entry["command"])): entry
        for entry in entries
    }
    batches = defaultdict(list)
    for (file, *_), entry in commands.items():
        words = shlex.split(entry["command"])
        batches[file.parent, tuple(words[: words.index("-o")])].append(file)
    return batches


def check(files: list[Path], command: tuple[str, ...], work: Path) -> bool:
    source = work / files[0].relative_to(Path.cwd()).as_posix().replace("/", "-")
    source.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
    # GCC reports our own deprecated calls; clang would report those inside libstdc++ 12 too.
    flags = ["-Wno-unknown-warning-option", "-Wno-deprecated-declarations", f"-idirafter{work}"]
    options = ["--quiet", "--config-file=.clang-tidy", str(source), "--", *command[1:], *flags]
    result = subprocess.run(["clang-tidy", *options], capture_output=True, text=True)
    if "clang-diagnostic-error" in result.stdout and len(files) > 1:
        half = len(files) // 2
        return check(files[:half], command, work) & check(files[half:], command, work)
    verdict = "clean" if result.returncode == 0 else result.stdout or result.stderr
    print(
        f"clang-tidy, {len(files)} from {files[0].relative_to(Path.cwd())}: {verdict}", flush=True
    )
    return result.returncode == 0


def main(build: Path, jobs: int, folders: list[Path]) -> int:
    work = build / "batches"
    work.mkdir(exist_ok=True)
    batches = [
        (files, command)
        for (folder, command), files in find_batches(build).items()
        if not folders or folder in folders
    ]
    lend_omp_header(batches[0][1][0], work)
    with ThreadPoolExecutor(jobs) as pool:
        clean = list(pool.map(lambda batch: check(*batch, work), batches))
    return 0 if all(clean) else 1


if __name__ == "__main__":
    only = [Path(folder).resolve() for folder in sys.argv[3:]]
    sys.exit(main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), only))
