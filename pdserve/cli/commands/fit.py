"""`pdctl fit`: measures a node for `pdctl plan` and the sim backend."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pdserve.cli.flags import with_settings
from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings, ModelSettings


@with_settings(
    without=(
        "chat_template",
        "tool_call_parser",
        "reasoning_parser",
        "generation_config",
        "limit_mm_per_prompt",
        "mm_processor_kwargs",
    )
)
def fit(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    models: ModelSettings,
    engine: EngineSettings,
) -> None:
    """Time a model's steps on this machine, and write a profile for `plan`. Give the flags that nodes will have."""
    from pdserve.bench.fit import measure
    from pdserve.common.profile import format_profile
    from pdserve.common.runtime.process import run_to_exit, unless_stopped

    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise UserError(f"cannot write the profile to {output}")

    def show_progress(done: int, total: int) -> None:
        if done % 10 == 0:
            print(f"Timing steps: {done} of {total} shapes", file=sys.stderr, flush=True)

    async def write_profile() -> None:
        profile, timings = await measure(models, engine, show_progress)
        output.write_bytes(format_profile(profile))
        relative_errors = sorted(abs(profile.step_s(work) / time_s - 1) for work, time_s in timings)
        median = relative_errors[len(relative_errors) // 2]
        worst = relative_errors[-1]
        print(f"Wrote {output}: {profile.description}.")
        print(f"It fits {len(timings)} shapes to {median:.1%} at the median, {worst:.0%} at worst.")

    run_to_exit(unless_stopped(write_profile()))
