"""Split MAWPS for `mawps.yaml`: `python -m benchmarks.mawps FILE FOLDER`. It has repeats, and is sorted by kind."""

import json
import random
import re
import sys
from pathlib import Path

HELD_OUT = 200

if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    rows = source.read_bytes().splitlines()
    lines = list({re.sub(r"\W", "", json.loads(row)["input"].lower()): row for row in rows}.values())
    random.Random(0).shuffle(lines)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "test.jsonl").write_bytes(b"\n".join(lines[:HELD_OUT]) + b"\n")
    (folder / "train.jsonl").write_bytes(b"\n".join(lines[HELD_OUT:]) + b"\n")
