"""Install the package into new environments outside the checkout, and run the demo in each.

python -m tools.check_install [--source wheel]...

It installs the last commit.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "sdist", "git")


def build_distributions(directory: Path) -> dict[str, str]:
    """Build the wheel and the sdist in `directory`, and return the pip requirement for each source."""
    subprocess.run(["git", "clone", "--quiet", ROOT, directory / "clone"], check=True)
    command = [sys.executable, "-m", "build", "--outdir", directory / "dist", directory / "clone"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wheel, sdist = (str(next((directory / "dist").glob(pattern))) for pattern in ("*.whl", "*.tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


def run_demo(requirement: str, directory: Path) -> float:
    """Return the demo's AUC from a read-only environment. Root ignores permissions, so files are compared."""
    environment_path = (
        directory / "environment"
    )  # Compiled kernels are shared only between installs at one path.
    environment_path.mkdir()
    try:
        subprocess.run([sys.executable, "-m", "venv", environment_path], check=True)
        pip = [environment_path / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, requirement], check=True)
        subprocess.run(["chmod", "-R", "a-w", environment_path], check=True)
        before = set(environment_path.rglob("*"))
        output = subprocess.check_output(
            [environment_path / "bin/ooc-boost", "demo", "--rows", "100000", "--json", "--quiet"],
            cwd=directory,
            env={**os.environ, "XDG_CACHE_HOME": str(directory / "cache")},
        )
        if written := set(environment_path.rglob("*")) - before:
            sys.exit(f"The demo wrote into the installation directory: {min(written)}")
        return float(json.loads(output)["metrics"]["auc"])
    finally:
        subprocess.run(["chmod", "-R", "u+w", environment_path], check=True)
        shutil.rmtree(environment_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", action="append", choices=SOURCES, help="Default: all.")
    parser.add_argument(
        "--folder",
        dest="directory",
        metavar="FOLDER",
        type=Path,
        help="Work here, and keep the compiled kernels for next time.",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        requirements = build_distributions(Path(temporary))
        directory = (arguments.directory or Path(temporary)).resolve()
        for source in arguments.source or SOURCES:
            print(f"{source}: AUC {run_demo(requirements[source], directory):.6f}")


if __name__ == "__main__":
    main()
