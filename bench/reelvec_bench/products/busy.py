"""How full a server with a fixed latency is kept."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reelvec_bench.fixtures.servers import MockResponse, MockServer
from reelvec_bench.measure import run_command

_ANSWER = json.dumps({"attributes": [{"name": "Power", "value": "5kW", "printed": "Power 5kW"}]})


def keep_busy(
    folder: Path, slots: int = 64, seconds: float = 1, rounds: int = 20
) -> dict[str, Any]:
    """Busy is the slots' time in use, from the first request's arrival to the last reply.

    Products have 1 to 11 photos of 800x800. The check is off, and so is OCR's cost after the end.
    """
    random, left, number = np.random.default_rng(0), slots * rounds, 0
    while left:
        (own := folder / f"P{(number := number + 1)}").mkdir(parents=True)
        for place in range(count := min(left, int(random.integers(1, 12)))):
            noise = Image.fromarray(random.integers(256, size=(60, 60, 3), dtype=np.uint8))
            noise.resize((800, 800)).save(own / f"{place}.jpg")
        left -= count
    (folder / "schema.txt").write_text("Power\nSpeed\n", "utf-8")
    with MockServer(lambda _: MockResponse(_ANSWER, seconds=seconds)) as server:
        command = [sys.executable, "-P", "-m", "reelvec", "extract", str(folder), "--check", "off"]
        command += ["-o", f"{folder}.jsonl", "--url", server.url, "--concurrency", str(slots)]
        run_command(command)
    starts, ends = np.array([(request.start, request.end) for request in server.requests]).T
    at_once = max(int(((starts <= start) & (ends > start)).sum()) for start in starts)
    return {
        "slots": slots,
        "latency_seconds": seconds,
        "requests": len(starts),
        "most_at_once": at_once,
        "busy": round(len(starts) * seconds / slots / float(ends.max() - starts.min()), 4),
    }
