import argparse
import platform
from importlib import metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(args: argparse.Namespace) -> int:
    print(f"{'python':17}{platform.python_version()} on {platform.system()}")
    for package in ("treadle", "torch", "tokenizers", "huggingface_hub"):
        print(f"{package:17}{version(package)}")
    from treadle import engine

    print(f"{'device':17}cpu ({platform.machine()}), {engine.num_threads()} threads")
    for label, dtype in (("kernels", "float32"), ("for bfloat16", "bfloat16")):
        available = ", ".join(engine.kernel_sets(dtype))
        print(f"{label:17}{engine.kernels_in_use(dtype=dtype)} in use, of {available}")
    gpu = engine.find_device("auto")
    print(f"{'gpu':17}{'none found' if gpu == 'cpu' else _describe(gpu)}")
    built = {"CUDA kernels": engine.cuda_kernels_built(), "CUDA graphs": engine.cuda_graphs_built()}
    parts = (f"{'with' if has else 'without'} {part}" for part, has in built.items())
    print(f"{'built':17}{', '.join(parts)}\n")

    checks = engine.check_kernels()
    if gpu != "cpu":
        checks += engine.check_kernels(device=gpu, dtype="bfloat16")
    for check in checks:
        verdict = "ok" if check["passed"] else f"FAILED {check['failure']}".rstrip()
        print(f"{check['kernels']:13}{check['op']:28}error {check['error']:.1e}  {verdict}")
    passed = sum(check["passed"] for check in checks)
    print(f"\n{passed} of {len(checks)} kernels agree with their reference")
    return 0 if passed == len(checks) else 1


def _describe(device: str) -> str:
    import torch

    from treadle import engine

    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{torch.cuda.device_count()} x {gpu.name} (sm_{gpu.major}{gpu.minor}, "
        f"{gpu.total_memory / 2**30:.0f} GiB), kernels {engine.kernels_in_use(device)}"
    )


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed as a package)"
