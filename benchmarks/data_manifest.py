"""Time and peak memory of opening a manifest, by format and row count.

python benchmarks/data_manifest.py --rows 1000000 10000000
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

CAPTION = (
    "A golden retriever runs along a wet beach at sunset, chasing a red ball, while waves "
    "roll in and the camera pans slowly to follow it. Take"
)
# In a process of its own, so that the peak is that of reading alone.
READ = """
import resource, sys, time
start = time.perf_counter()
from dsv_train.data import read_dataset
records = read_dataset(sys.argv[1])
assert len(records) == int(sys.argv[2]) and records[-1].caption.endswith(str(len(records) - 1))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
seconds = time.perf_counter() - start
print(f"{seconds:6.1f} s, {time.process_time():6.1f} s of CPU, {peak * 1024 / 1e9:5.2f} GB")
"""


def rows(numbers: range) -> Iterator[tuple[str, str]]:
    return ((f"videos/{n // 1000:05d}/{n:08d}.mp4", f"{CAPTION} {n}") for n in numbers)


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.schema([("path", pyarrow.string()), ("text", pyarrow.string())])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for start in range(0, count, 100_000):
                columns = zip(*rows(range(start, min(count, start + 100_000))), strict=True)
                writer.write_table(pyarrow.table(list(columns), schema=schema))
        return
    head, line, tail = {
        ".csv": ("path,text,fps\n", '{},"{}",30\n', ""),
        ".tsv": ("path\ttext\tfps\n", "{}\t{}\t30\n", ""),
        ".jsonl": ("", '{{"path": "{}", "text": "{}", "fps": 30}}\n', ""),
        ".json": ("[", '{{"path": "{}", "text": "{}", "fps": 30}},\n', "]"),
    }[path.suffix]
    with path.open("w") as file:
        file.write(head)
        file.writelines(line.format(*row) for row in rows(range(count - 1)))
        file.write(line.format(*next(rows(range(count - 1, count)))).removesuffix(",\n") + tail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "tsv", "json", "jsonl", "parquet"])
    arguments = parser.parse_args()
    for suffix in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"metadata.{suffix}")
                write(path, count)
                print(f"{suffix:8}{count:>11,} rows", end=" ", flush=True)
                subprocess.run([sys.executable, "-c", READ, path, str(count)], check=True)


if __name__ == "__main__":
    main()
