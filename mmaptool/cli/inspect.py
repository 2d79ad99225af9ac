"""mmaptool inspect"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from mmaptool.cli.options import FromFormat, Json, Paths, RawDtype, RawOffset, RawShape, read_options
from mmaptool.cli.render import (
    can_print,
    console,
    plain,
    print_error,
    print_fields,
    print_json,
    print_json_failure,
    print_table,
)
from mmaptool.errors import DamagedError, InputError, UnrecognisedError
from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.inputs.describe import Summary
    from mmaptool.inspection.inspection import Inspection
    from mmaptool.store.schema import FieldSpec

_FIELDS_SHOWN = 100
_NAMES_SHOWN = 5


def command(
    paths: Paths,
    head: Annotated[int, typer.Option(metavar="N", min=0, show_default=False, help="Show the first N rows.")] = 0,
    stats: Annotated[bool, typer.Option("--stats", help="Read it all, for ranges, NaNs and histograms.")] = False,
    from_format: FromFormat = None,
    raw_dtype: RawDtype = None,
    raw_shape: RawShape = None,
    raw_offset: RawOffset = None,
    json: Json = False,
) -> None:
    """Show what a dataset or any input file holds, from its headers.

    Exits 1 if it is damaged or in no known format. It never writes.

    Example: mmaptool inspect data.npy --head 3 --stats
    """
    from mmaptool.inspection.inspection import inspect

    try:
        result = inspect(paths, read_options(from_format, raw_dtype, raw_shape, raw_offset), head=head, stats=stats)
    except (DamagedError, UnrecognisedError) as error:
        _fail(error, {"format": None, "damage": error.cause} if json else None)
    if not json:
        for number, (name, each) in enumerate((result.splits or {"": result}).items()):
            print("\n" * bool(number) + plain(f"{name}/ ") * bool(name), end="")
            _print(each)
    if result.damage:
        _fail(result.damage, result.to_dict() if json else None)
    if json:
        print_json(result.to_dict())


def _fail(error: InputError, found: Mapping[str, Any] | None) -> NoReturn:
    if found:
        print_json_failure(error.cause, error.hint, found)
    print_error(error.cause, error.hint)
    raise typer.Exit(1)


def _print(result: "Inspection") -> None:
    summary = result.summary
    print(plain(_headline(summary)))
    _print_fields(summary)
    print()
    cached = "unknown"
    if result.cached_bytes is not None:
        cached = f"{result.cached_bytes / max(1, summary.bytes):.0%}, {format_size(result.cached_bytes)}"
    details = {key: value for key, value in summary.details.items() if key not in ("lengths", "refused")}
    for key, value in {**details, "in the page cache": cached}.items():
        print(plain(f"  {key.replace('_', ' ')}: {repr(value) if str(value).isspace() else value}"))
    for reason in summary.details.get("refused", ()):
        print(plain(f"  left out: {reason}"))
    if result.head is not None:
        _print_head(result.head)
    if result.stats is not None:
        _print_stats(result.stats)


def _headline(summary: "Summary") -> str:
    if summary.rows is not None:
        rows = format_count(summary.rows, "row")
    else:
        rows = "members of unequal length" if "lengths" in summary.details else "rows not counted (--stats counts them)"
    is_dataset = summary.format == "dataset"
    pieces = format_count(summary.shards, "shard") if is_dataset else format_count(len(summary.files), "file")
    return f"{summary.format}: {rows}, {format_size(summary.bytes)} in {pieces}"


def _print_fields(summary: "Summary") -> None:
    lengths = summary.details.get("lengths", {})
    shown = summary.fields[:_FIELDS_SHOWN]
    print_fields((spec.name, str(spec), _notes(spec, lengths)) for spec in shown)
    if len(summary.fields) > len(shown):
        print(f"  and {len(summary.fields) - len(shown):,} more, which --json lists")


def _notes(spec: "FieldSpec", lengths: Mapping[str, int]) -> str:
    if spec.name in lengths:
        return format_count(lengths[spec.name], "row")
    if spec.tokenizer:
        return f"vocabulary of {spec.tokenizer.get('vocab_size')}"
    for label, names in (("columns", spec.columns), ("categories", spec.categories)):
        if names is not None:
            more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
            return f"{label}: {', '.join(names[:_NAMES_SHOWN])}{more}"
    return ""


def _print_head(head: Mapping[str, Sequence[Any]]) -> None:
    names = list(head)[:_FIELDS_SHOWN]
    name_width = max((len(plain(name)) for name in names), default=0)
    room = max(20, console().width - name_width - 4)
    for number in range(max(map(len, head.values()), default=0)):
        print(f"\nrow {number}" if len(names) > 1 or not number else f"row {number}")
        for name in names:
            if number < len(head[name]):
                text = plain(_cell(head[name][number]))
                print(f"  {plain(name):{name_width}}  {text if len(text) <= room else text[: room - 3] + '...'}")


def _cell(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"shape", "start"}:
        return f"{tuple(value['shape'] or '') or ''} {_cell(value['start'])}".lstrip()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_cell(member)}" for name, member in value.items()) + "}"
    return f"[{', '.join(map(_cell, value))}]" if isinstance(value, list) else str(value)


def _print_stats(stats: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [_stats_row(label, values) for name, each in stats.items() for label, values in _series(name, each)]
    if rows:
        print()
        print_table(rows, header=("", "min", "max", "mean", "NaN", "histogram"), right=(1, 2, 3, 4))
    for name, each in stats.items():
        for label, values in _series(name, each):
            if values["infinite"]:
                print(plain(f"  {label.strip()}: {format_count(values['infinite'], 'infinite value')}"))
        if "commonest" in each:
            counts = [*each["commonest"].items(), *[("missing", each["nan"])] * bool(each["nan"])]
            print(plain(f"  {name}: {', '.join(f'{category} {count:,}' for category, count in counts)}"))


def _series(name: str, stats: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if "min" in stats:
        yield name, stats
    if "lengths" in stats:
        yield f"{name} (length)", stats["lengths"]
    for column, values in stats.get("columns", {}).items():
        yield f"{name}.{column}", values


def _stats_row(label: str, values: Mapping[str, Any]) -> list[str]:
    numbers = (values.get(key) for key in ("min", "max", "mean"))
    cells = [f"{each:.5g}" if isinstance(each, float) else "" if each is None else str(each) for each in numbers]
    counts = values.get("histogram", {}).get("counts", [])
    levels = "·▁▂▃▄▅▆▇█" if can_print("·▁█") else "_.:-=+*#@"
    return [label, *cells, f"{values['nan']:,}", "".join(levels[-(-8 * count // max(counts))] for count in counts)]
