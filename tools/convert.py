"""Turn a CSV or Parquet log, one row per step, into a dataset.

    python tools/convert.py log.csv data/log.hdf5 --observations 'obs_*' --actions torque \\
        --reward reward --episode episode --terminal done
"""

import argparse
import csv
import fnmatch
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

import recording
from scripts import bdql, command_line

FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0}


def plain(name: Any) -> str:
    return " ".join(str(name).split()).casefold()


def read_csv(args: argparse.Namespace) -> Any:
    """The table, indexed by line number. Its header is the first line that names the reward."""
    with args.log.open(encoding=args.encoding, newline="") as file:
        for (index, line), separator in itertools.product(enumerate(itertools.islice(file, 100)), ",;\t|"):
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(header) > 1 and plain(args.reward) in map(plain, header):
                skip = index
                break
        else:
            raise bdql.UserError(f"none of the first 100 lines of {args.log} names a column '{args.reward}'")
    table = bdql.need("pandas").read_csv(
        args.log, sep=separator, skiprows=skip + 1, names=range(len(header)), encoding=args.encoding,
        decimal=args.decimal, skipinitialspace=True, skip_blank_lines=False, low_memory=False,
        keep_default_na=False, na_values=[""],
        dtype={i: str for i, name in enumerate(header) if plain(name) == plain(args.episode)},
    )  # fmt: skip
    if table.index.tolist() != list(range(len(table))):
        raise bdql.UserError(f"line {skip + 2} has more values than the header has names")
    table.columns, table.index = header, table.index + skip + 2
    return table.rename_axis("line")


def select(table: Any, patterns: list[str]) -> list[Any]:
    """Columns in the order given; a pattern's matches by name, so the file's order plays no part."""
    chosen, names = [], [plain(name) for name in table.columns]
    for pattern in map(plain, patterns):
        matches = [i for i, name in enumerate(names) if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise bdql.UserError(f"no column matches '{pattern}' among {', '.join(map(str, table.columns))}")
        if twice := [names[i] for i in matches if names.count(names[i]) > 1]:
            raise bdql.UserError(f"two columns are named '{twice[0]}'")
        matches.sort(
            key=lambda i: re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[i])
        )  # 2 before 10
        chosen += [table.iloc[:, i] for i in matches]
    return chosen


def refuse(column: Any, bad: Any, wanted: str) -> None:
    if bad.any():
        where = bad.idxmax()
        value = "nothing" if column.isna()[where] else f"'{column[where]}'"
        raise bdql.UserError(
            f"{column.index.name} {where}, column '{column.name}': found {value}, not {wanted}"
        )


def numbers(column: Any, decimal: str) -> np.ndarray:
    if isinstance(column.iloc[0], np.ndarray):  # a Parquet list column
        return np.stack(column.to_list())
    values = column
    if column.dtype.kind not in "biuf":
        words = column.astype(str).str.strip().str.lower().str.replace("\N{MINUS SIGN}", "-")
        words = words.str.translate(str.maketrans(".,", ",.")) if decimal == "," else words
        values = words.map(FLAGS).fillna(bdql.need("pandas").to_numeric(words, errors="coerce"))
    values = values.astype(float)
    refuse(column, ~np.isfinite(values), f"a finite number (the decimal mark is '{decimal}'; see --decimal)")
    return values.to_numpy()


def convert(table: Any, args: argparse.Namespace) -> recording.Arrays:
    pandas = bdql.need("pandas")
    named = [
        args.observations,
        args.actions,
        [args.reward],
        [args.terminal],
        [args.timeout],
        args.next_observations,
    ]
    columns = {
        key: select(table, names) for key, names in zip(bdql.KEYS, named, strict=True) if names and names[0]
    }
    used = [column.name for group in columns.values() for column in group]
    if twice := [name for name in used if used.count(name) > 1]:
        raise bdql.UserError(f"the column '{twice[0]}' is chosen twice; narrow the patterns")
    for key, group in columns.items():
        print(f"{key}: {', '.join(plain(column.name) for column in group)}")
    arrays = {
        k: bdql.check_array(k, np.column_stack([numbers(c, args.decimal) for c in v]))
        for k, v in columns.items()
    }
    for key in ("terminals", "timeouts"):
        arrays.setdefault(key, np.zeros(len(table), bool))
    if args.episode:
        names = select(table, [args.episode])[0]
        refuse(names, names.isna(), "an episode's name")
        episodes = pandas.factorize(names.astype(str).str.strip())[0]
        steps = numbers(select(table, [args.step])[0], args.decimal) if args.step else np.arange(len(table))
        order = np.lexsort((steps, episodes))
        arrays, ends = (
            {key: array[order] for key, array in arrays.items()},
            np.diff(episodes[order], append=-1) != 0,
        )
        gaps = np.diff(steps[order], append=np.nan)
        if (repeats := order[1:][((gaps == 0) & ~ends)[:-1]]).size:
            raise bdql.UserError(
                f"{table.index.name} {table.index[repeats[0]]} repeats a step of its episode"
            )
        if args.step and (skips := (gaps > 1.5 * np.median(gaps[~ends])) & ~ends).any():
            print(f"steps are missing in {skips.sum()} places; each gap counts as a timeout")
            ends |= skips
        arrays["timeouts"] |= ends & ~arrays["terminals"]
    return arrays


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("log", type=Path, help=".parquet, or delimited text")
    parser.add_argument("out", type=Path, help=".hdf5 or .npz file to write")
    parser.add_argument("--observations", nargs="+", required=True, help="column names or patterns")
    parser.add_argument("--actions", nargs="+", required=True, help="column names or patterns")
    parser.add_argument("--reward", required=True, help="the reward for the row's action")
    parser.add_argument("--episode", help="names each row's episode; episodes may be interleaved")
    parser.add_argument(
        "--step", help="with --episode: a number that orders rows (default: the file's order)"
    )
    parser.add_argument("--terminal", help="true where the task itself ended")
    parser.add_argument("--timeout", help="true where the episode was cut off")
    parser.add_argument("--next_observations", nargs="+", help="column names or patterns")
    parser.add_argument("--env", default="", help="the environment that runs on this data default to")
    parser.add_argument("--decimal", choices=[".", ","], default=".", metavar="MARK", help="decimal mark")
    parser.add_argument("--encoding", default="utf-8-sig", help="of a text file (default: UTF-8)")
    args = parser.parse_args()
    if not (args.episode or args.terminal or args.timeout or args.next_observations):
        raise bdql.UserError("say where episodes end: give --episode, --terminal or --timeout")
    if args.step and not args.episode:
        raise bdql.UserError("--step needs --episode")
    recording.refuse_existing(args.out)
    bdql.check_size(args.log.stat().st_size)
    try:
        if args.log.suffix.lower() in (".parquet", ".pq"):
            bdql.need("pyarrow")
            table = bdql.need("pandas").read_parquet(args.log)
            table = table.reset_index(drop=not any(table.index.names)).rename_axis("row")
        else:
            table = read_csv(args)
        if (table := table.dropna(how="all")).empty:
            raise bdql.UserError(f"{args.log} has no rows")
        arrays = convert(table, args)
    except UnicodeError as error:
        raise bdql.UserError(f"{args.log} is not {args.encoding} text; give its --encoding") from error
    except (ValueError, LookupError, csv.Error) as error:
        raise bdql.UserError(f"{args.log} cannot be read: {error}") from error
    recording.write(args.out, arrays, args.log.stem, args.env)


if __name__ == "__main__":
    bdql.run_command(main)
