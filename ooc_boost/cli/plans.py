"""What `train --dry-run` prints."""

from collections.abc import Iterator

from ooc_boost.api import Plan
from ooc_boost.boosting.forecast.report import format_forecast
from ooc_boost.cli.tables import format_table
from ooc_boost.runtime.memory import format_size


def format_plan(plan: Plan) -> str:
    threads = "1 thread" if plan.threads == 1 else f"{plan.threads} threads"
    heading = f"{plan.rows:,} rows, {plan.objective}, {threads}."
    if plan.sampled_rows is not None:
        heading = f"About {heading} All figures are estimates, from a sample of {plan.sampled_rows:,} rows."
    sizes = {**plan.memory, "total": sum(plan.memory.values()), "limit": plan.memory_limit}
    memory_rows = [[f"  {use}", format_size(size)] for use, size in sizes.items()]
    disk_rows = [
        [f"  {shard.path}", *map(format_size, (shard.blocks, shard.pages, shard.free))]
        for shard in plan.shards
    ]
    return "\n\n".join(
        [
            heading,
            format_table([["Memory", ""], *memory_rows]),
            format_table([["Disk needed", "blocks", "pages", "free"], *disk_rows]),
            "\n".join(_describe_disk_usage(plan)),
            *(["\n".join(format_forecast(plan.time))] if plan.time else []),
        ]
    )


def _describe_disk_usage(plan: Plan) -> Iterator[str]:
    for shard in plan.shards:
        if (missing_bytes := shard.blocks + shard.pages - shard.free) > 0:
            yield f"{shard.path} lacks {format_size(missing_bytes)} of free space."
    if plan.scratch:
        yield f"Scratch files take {format_size(plan.scratch)}."
    passes = f"{plan.passes_per_round:.3g} {'pass' if plan.passes_per_round == 1 else 'passes'}"
    condition = "" if plan.bytes_read_per_round else " once the pages are pinned"
    yield (
        f"A round of trees makes up to {passes} and reads {format_size(plan.bytes_read_per_round)} "
        f"from disk{condition}."
    )
