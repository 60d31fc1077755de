"""Copy the marked regions of algorithms/bdql.py into its siblings; --check only compares them."""

import argparse
import re
import sys
from pathlib import Path

REGION = re.compile(r"^ *# region (\S+)\n.*?^ *# endregion\n", re.MULTILINE | re.DOTALL)


def regions(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8")
    found = {match[1]: match[0] for match in REGION.finditer(text)}
    if len(re.findall(r"(?m)^ *# (?:end)?region\b", text)) != 2 * len(found):
        sys.exit(f"error: {path} has a region that is unclosed, nested or named twice")
    return found


def sync(folder: Path, write: bool) -> list[Path]:
    """The siblings that differ from bdql.py."""
    source, stale = regions(folder / "bdql.py"), []
    for path in sorted(folder.glob("*.py")):
        if unknown := regions(path).keys() - source.keys():
            sys.exit(f"error: {path} has regions that bdql.py lacks: {', '.join(sorted(unknown))}")
        text = path.read_text("utf-8")
        if (synced := REGION.sub(lambda match: source[match[1]], text)) != text:
            stale.append(path)
            if write:
                path.write_text(synced, "utf-8")
    return stale


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if any differs")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent.parent / "algorithms")
    args = parser.parse_args()
    names = ", ".join(path.name for path in sync(args.folder, write=not args.check))
    if names and args.check:
        sys.exit(f"error: shared regions differ in {names}. Edit bdql.py, then run tools/sync.py")
    print(f"updated {names}" if names else "all regions match")
