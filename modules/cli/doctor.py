"""`halfbyte doctor`: which kernels run on this machine, and whether they give the right results."""

import argparse
import json
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import GIB

if TYPE_CHECKING:
    from halfbyte.kernels.self_check import CheckResult


@dataclass(slots=True)
class Report:
    """What is found of one device."""

    device: str
    hardware: str
    kernels: str | None = None
    problem: str | None = None  # why there are no kernels
    checks: list["CheckResult"] = field(default_factory=list)

    @property
    def healthy(self) -> bool:
        return self.problem is None and all(check.passed for check in self.checks)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    """Prints the reports. The status is 1 if a device that is there is unusable or gives a wrong result."""
    driver = _driver_version()
    software = {**_library_versions(), "driver": driver}
    if not args.json:
        for name, version in software.items():
            print(f"{name:<8}{version or 'none'}", flush=True)
    reports = []
    for report in _reports(driver is not None):
        reports.append(report)
        if not args.json:
            _print(report)
    healthy = all(report.healthy for report in reports)
    if args.json:
        print(json.dumps({"healthy": healthy, "software": software, "devices": list(map(asdict, reports))}))
    else:
        print("\nAll checks passed." if healthy else "\nSome kernels do not work here.")
    return 0 if healthy else 1


def _print(report: Report) -> None:
    print(f"\n{report.device:<8}{report.hardware}")
    if report.kernels or report.problem:
        print(f"  kernels: {report.kernels or f'none, because {report.problem}'}")
    for check in report.checks:
        print(f"  {'ok' if check.passed else 'FAILED':<8}{check.name:<20}{check.detail}", flush=True)


def _reports(has_driver: bool) -> Iterator[Report]:
    import torch

    from halfbyte.kernels.cuda.gpu import require_gpu

    yield _cpu_report()
    try:
        require_gpu()
    except BackendError as error:
        yield (
            Report("cuda", "an NVIDIA driver", problem=str(error))
            if has_driver
            else Report("cuda", "no NVIDIA GPU")
        )
    else:
        yield from map(_gpu_report, range(torch.cuda.device_count()))


def _cpu_report() -> Report:
    from halfbyte.kernels.cpu import CpuBackend
    from halfbyte.kernels.host import available_memory
    from halfbyte.kernels.self_check import self_check

    hardware = f"{platform.machine()}, {available_memory() / GIB:.1f} GiB free"
    try:
        backend = CpuBackend()
    except BackendError as error:
        return Report("cpu", hardware, problem=str(error))
    return Report("cpu", hardware, backend.description, checks=self_check(backend))


def _gpu_report(index: int) -> Report:
    import torch

    from halfbyte.kernels.cuda import CudaBackend

    report = Report(f"cuda:{index}", "unknown")
    try:
        report.hardware = torch.cuda.get_device_name(index)
        free, total = torch.cuda.mem_get_info(index)
        report.hardware += f", {free / GIB:.1f} of {total / GIB:.1f} GiB free"
        backend = CudaBackend(report.device)
    except (BackendError, RuntimeError) as error:  # torch's, for a card that is full or broken
        report.problem = str(error).splitlines()[0]
    else:
        report.kernels, report.checks = backend.description, backend.check()
    return report


def _library_versions() -> dict[str, str | None]:
    import torch

    from halfbyte.kernels.cuda.gpu import load_cupy

    versions: dict[str, str | None] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions["cupy"] = versions["nvrtc"] = None
    try:
        cupy = load_cupy()
        versions["cupy"] = cupy.__version__
        versions["nvrtc"] = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    except (BackendError, RuntimeError, OSError):
        pass  # where there is a GPU, its report gives the reason
    return versions


def _driver_version() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"
    # On a failure this is nvidia-smi's own explanation.
    return (answer.stdout + answer.stderr).strip().partition("\n")[0]
