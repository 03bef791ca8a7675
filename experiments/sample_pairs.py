"""Cap the attacks of one method in a JSONL file of pairs, to bound the cost of a method with long prompts."""

import json
import random
from pathlib import Path

import typer


def main(source: Path, target: Path, method: str = "prompt_with_random_search", keep: int = 100) -> None:
    groups: dict[str, list[str]] = {}
    for line in source.read_text(encoding="utf-8").strip().split("\n"):
        groups.setdefault(json.loads(line)["method"], []).append(line)
    rng = random.Random(0)
    sampled = [rng.sample(lines, keep if name == method else len(lines)) for name, lines in sorted(groups.items())]
    target.write_text("".join(f"{line}\n" for lines in sampled for line in lines), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
