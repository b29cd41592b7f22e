"""Join verified cells into combined wheels, and prove each under every torch that it serves."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from kernelwright.cell import Cell
from kernelwright.combine.joining import join
from kernelwright.combine.layout import layout_of, served_text
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, WrongWheelError
from kernelwright.files import digest, locked, sha256_of
from kernelwright.pipeline.dist import CombinedEntry
from kernelwright.pipeline.finishing import NOT_LOADED, own_recipe
from kernelwright.pipeline.run import Outcome, Run
from kernelwright.pipeline.status import CellLog
from kernelwright.project.combined_wheels import Combination
from kernelwright.provision.home import using_installs
from kernelwright.provision.torch.parts import TorchFinder
from kernelwright.reporting import reporting_to, say
from kernelwright.verify.judge import verify
from kernelwright.verify.report import Expectations, Finding, Report, TorchChoice, as_text
from kernelwright.verify.trial_load import trial_load
from kernelwright.wheel.description import describe_wheel


def combine_in_dist(run: Run, combinations: Sequence[Combination]) -> list[Outcome]:
    """Bring each combined wheel up to date whose cells are all there. The others must wait."""
    outcomes = []
    for combination in combinations:
        started = time.monotonic()
        # Cells may be built by several processes, each of which comes here when it is done.
        with locked(run.dist.log_of(combination.id, ".lock")):
            try:
                if found := _bring_up_to_date(run, combination):
                    (entry, unchanged), seconds = found, time.monotonic() - started
                    outcomes.append(Outcome(combination.id, seconds, entry, None, unchanged))
            except KernelwrightError as error:
                outcomes.append(Outcome(combination.id, time.monotonic() - started, None, error))
    return outcomes


def combine_and_prove(
    run: Run, combination: Combination, wheels: Mapping[str, Path], folder: Path
) -> tuple[Path, Report]:
    """Write the combined wheel into `folder`. `wheels` has each cell's verified one, by its id."""
    verbose = bool(run.env.switch("KERNELWRIGHT_VERBOSE"))
    log = CellLog(combination.id, run.dist.log_of(combination.id), verbose)
    log.say(f"Combining {len(wheels)} cell{'s' * (len(wheels) > 1)}")
    with using_installs(), reporting_to(log.say):
        wheel = join(
            list(wheels.values()),
            folder,
            name=combination.id,
            channel=combination.channel,
            choices=run.project.config.combine_files,
            host=run.tools(combination.cells[-1], to_build=True).toolchain.host,
            env=run.env,
        )
    torches: list[TorchChoice] = []
    loaded: list[Finding] = []
    for cell in combination.cells:
        torch, findings = _load_under(run, cell, wheel)
        torches += torch
        loaded += findings
    report = verify(wheel, Expectations(find_torches=lambda *_: torches)).plus(loaded)
    log.detail(as_text(report))
    for finding in loaded:
        if finding.status == "not-checked":
            log.say(f"{finding.status}: {finding}")
    if not report.ok:
        heading = f"{wheel.name} does not work as its cells' wheels do:"
        raise WrongWheelError(
            "\n".join([heading, *map(str, report.failures)]), code="failed-verification"
        )
    layout = layout_of(wheel)
    assert layout is not None
    log.say(f"Verified {wheel.name}, for {served_text(layout.records)}")
    return wheel, report


def _bring_up_to_date(run: Run, combination: Combination) -> tuple[CombinedEntry, bool] | None:
    """Return the wheel's entry and whether it was unchanged, or None if a cell is not built."""
    dist = run.dist
    present = dist.present_entries()
    wanted = [cell.id for cell in combination.cells]
    if waiting := [each for each in wanted if each not in present or not dist.holds(present[each])]:
        say(f"[{combination.id}] Waits for {', '.join(waiting)}")
        return None
    entries = [present[each] for each in wanted]
    inputs, recipe = {each.cell: each.sha256 for each in entries}, _recipe(run, combination)
    earlier = None if run.force else dist.combined().get(combination.id)
    if earlier and (earlier.inputs, earlier.recipe) == (inputs, recipe) and dist.holds(earlier):
        return earlier, True
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        wheels = {each.cell: dist.folder / each.path for each in entries}
        wheel, report = combine_and_prove(run, combination, wheels, Path(folder))
        record = describe_wheel(wheel).record
        assert record is not None
        entry = CombinedEntry(
            cell=combination.id,
            path=f"{combination.channel}/{wheel.name}",
            sha256=sha256_of(wheel),
            size=wheel.stat().st_size,
            archs=str(report.archs),
            sources=entries[0].sources,
            record=record.to_dict(),
            inputs=inputs,
            recipe=recipe,
        )
        dist.publish_combined(wheel, entry)
    return entry, False


def _recipe(run: Run, combination: Combination) -> str:
    """A digest of all that decides a combined wheel, besides the wheels of its cells."""
    settings = repr(list(run.project.config.combine_files.items()))
    return digest(combination.channel, settings, own_recipe(run.env))


@using_installs()
def _load_under(run: Run, cell: Cell, wheel: Path) -> tuple[list[TorchChoice], list[Finding]]:
    """Load the wheel under a cell's torch. Return that torch's exports, and the findings."""
    tools = run.tools(cell, to_build=True)
    torch = TorchFinder([tools.torch], None, run.env)(SpecifierSet(), None, cell.platform)
    if tools.python.has_only_headers:
        return torch, [NOT_LOADED]
    # A cell for the CPU is built against a torch that has CUDA.
    wants_cpu = {"KERNELWRIGHT_CPU_BUILD": str(int(cell.backend == "cpu"))}
    findings = trial_load(
        wheel,
        tools.python.python,
        Environment({**run.env.variables, **wants_cpu}),
        stub_dirs=tools.toolchain.toolkit.stub_dirs,
        external=run.project.config.external_libraries,
    )
    return torch, [finding.within(cell.label) for finding in findings]
