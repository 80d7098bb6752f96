"""The time of `read_prompts` at two sizes: `python benchmarks/prompts.py`."""

import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import pandas as pd
from harness import print_table

import workbench as wb

WRITERS = {
    "txt": lambda table, path: path.write_text("\n".join(table["text"])),
    "csv": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}


def table_of(rows: int) -> pd.DataFrame:
    texts = [f"When the ferry left at dawn, passenger number {n} was still asleep on the quay." for n in range(rows)]
    return pd.DataFrame({"text": texts, "topic": [f"topic {n % 7}" for n in range(rows)], "number": range(rows)})


def seconds(suffix: str, table: pd.DataFrame) -> str:
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[suffix](table, path := Path(folder, f"prompts.{suffix}"))
        assert wb.read_prompts(path)["text"].tolist() == table["text"].tolist()
        times = timeit.repeat(partial(wb.read_prompts, path), "gc.enable()", repeat=3, number=1)
        return f"{statistics.median(times):.2f}"


if __name__ == "__main__":
    tables = [table_of(100_000), table_of(1_000_000)]
    rows = ([suffix, *(seconds(suffix, table) for table in tables)] for suffix in WRITERS)
    print_table("Seconds", ["Format", "100,000 rows", "1,000,000 rows"], rows)
