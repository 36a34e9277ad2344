"""Run a command and record what it used: `python meter.py REPORT COMMAND...`.

A child's peak memory starts from its parent's, so the parent has to be a process as small as this one.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    # If a contender exhausts the machine's memory, it is the one to be killed, after the ballast.
    Path("/proc/self/oom_score_adj").write_text("500")
    started = time.time()
    status = subprocess.run(sys.argv[2:], check=False).returncode
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    report = {
        "started": started,
        "seconds": time.time() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * 1024,
        "disk_bytes": usage.ru_inblock * 512,
    }
    Path(sys.argv[1]).write_text(json.dumps(report))
    sys.exit(status if status >= 0 else 128 - status)
