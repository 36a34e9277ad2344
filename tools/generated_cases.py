"""Run many generated cases of the whole product, and print each one that fails.

python -m tools.generated_cases small --cases 2000
python -m tools.generated_cases real --cases 200 --seed 1

Small cases run in this process with low thresholds. Real ones run each command in a new process, and also
check its peak resident memory against the limit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.properties.cases import Case, CommandResult, check_case, draw_case, draw_distinct
from tests.properties.tables import REAL, ColumnGroup, TableSpec
from tests.properties.writers import WriterSpec
from tools.bench import meter

REAL_LIMITS_MIB = [512, 512, 460, 700, 1024, 2048]


def build_fixed_case(group: ColumnGroup, row_count: int, memory_mib: int) -> Case:
    return Case(
        writer=WriterSpec("pyarrow", "parquet", (("store_schema", False),), file_count=1),
        table=TableSpec(row_count, (group,), seed=0),
        objective="reg:squarederror",
        method=0,
        block_rows=65_536,
        memory_mib=memory_mib,
        threads=2,
        shard_count=1,
        codec="zstd:1",
        has_validation=False,
        output_suffix="parquet",
    )


# Every real run starts with these: spilled columns in long batches, and kept strings of more than 2 GiB.
FIXED_CASES = [
    build_fixed_case(ColumnGroup("float64", 7, 0, 1, 0), row_count=300_000, memory_mib=512),
    build_fixed_case(ColumnGroup("long_text", 1, 0, 3, 40_000), row_count=60_000, memory_mib=1024),
]


def run_measured(argv: list[str], directory: Path) -> CommandResult:
    usage = directory / "usage.json"
    command = [
        sys.executable,
        "-I",
        "-S",
        meter.__file__,
        str(usage),
        sys.executable,
        "-m",
        "ooc_boost",
        *argv,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    peak_mib = json.loads(usage.read_text())["peak_bytes"] / 2**20
    return CommandResult(process.returncode, process.stdout, process.stderr, peak_mib)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", choices=["small", "real"])
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", type=Path, help="where real cases write their files")
    parser.add_argument("--only", type=int, nargs="+", metavar="INDEX", help="run only these of the cases")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    peak_fractions = [0.0]

    def check_real_case(case) -> str:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:

            def run_command(argv: list[str]) -> CommandResult:
                result = run_measured(argv, Path(name))
                limit = next(int(flag[9:-3]) for flag in argv if flag.startswith("--memory="))
                peak_fractions.append(result.peak_mib / limit)
                return result

            return check_case(case, Path(name), run_command)

    if arguments.size == "small":
        from tests.properties.small_cases import check_small_case, small_cases

        strategy, check = small_cases, check_small_case
    else:
        strategy = draw_case(REAL, block_rows=[65_536], memory_limits=REAL_LIMITS_MIB).map(
            lambda case: (case,)
        )
        check = check_real_case

    fixed = [(case,) for case in FIXED_CASES] if arguments.size == "real" else []
    for index, drawn in enumerate(fixed + draw_distinct(strategy, arguments.cases, arguments.seed)):
        if arguments.only is not None and index not in arguments.only:
            continue
        try:
            outcomes[check(*drawn)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            details = "".join(traceback.format_exception(error, limit=-1))
            print(f"Case {index} failed: {drawn}\n{details[-1500:]}", flush=True)
        if outcomes.total() % 50 == 0:
            print(f"{outcomes.total()} cases", file=sys.stderr, flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    if arguments.size == "real":
        print(f"The highest peak was {max(peak_fractions):.0%} of its limit.")
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
