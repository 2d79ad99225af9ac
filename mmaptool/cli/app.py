"""The entry point, which finds the command, runs it, and turns errors into exit codes."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mmaptool import __version__
from mmaptool.cli import out_of_memory
from mmaptool.cli.render import plain, print_error, print_json_failure, print_warning, take_warnings
from mmaptool.errors import MmaptoolError, NoRoomError, scrub

# Each is a module of this package with a function `command`, and optionally `SETTINGS` for `Typer.command`.
# Their summaries are here so that listing them loads none.
COMMANDS = {
    "check": "Say whether your own training script fits its machine.",
    "run": "Run a command so that its DataLoaders need no room in /dev/shm.",
    "convert": "Convert raw files to memory-mapped shards.",
    "inspect": "Show what a dataset or any input file holds, from its headers.",
    "verify": "Check a dataset's checksums, or a plain file's structure.",
    "copy": "Copy a dataset between any two places, checking every byte.",
    "host": "Show this machine's memory and limits, and which binds first.",
    "plan": "Say whether data and its loader fit, by arithmetic alone.",
    "dry-run": "Try a layout for real, in supervised processes.",
    "explain": "Find the memory failure in a log, and say how to fix it.",
    "watch": "Run a command; report its peak memory, leaks and why it died.",
    "shm": "List shared-memory segments and who holds them, on Linux.",
    "demo": "Show a short tour of the commands, on generated data.",
}
_NO_COMMAND = (["--help"], ["-h"], ["--version"])
_START_JOBS = ("check", "dry-run", "run", "watch", "demo")  # their children must get the environment as the user set it
# With less address space, numpy's OpenBLAS ends the process as it loads, with the exit code of a negative answer.
_NUMPY_FLOOR = 128 * 2**20
_WITHOUT_NUMPY = ("host", "plan", "explain", "run", "watch", "shm")
_OBJECTS_OF_START_UP = 100_000  # searching them for garbage as they are imported takes a fifteenth of its time
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports those signals


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmaptool {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="With any command: show its decisions, and tracebacks.")
    ] = False,
) -> None:
    """Convert training data to memory-mapped shards, and learn whether it fits before you train.

    Example: mmaptool convert data.csv -o out && mmaptool plan out --workers 8
    """


class _HelpByTopic(TyperCommand):
    """This command groups its help by topic. typer does so only in its rich help, which is slow to load and cramped."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the options of --help in a section for each topic, since `convert` has too many for one list."""
        topics: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record:
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                topics.setdefault(getattr(parameter, "rich_help_panel", None) or default, []).append(record)
        width = max(len(name) for records in topics.values() for name, _ in records)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl([(name.ljust(width), meaning) for name, meaning in records])


def build_app(commands: Iterable[str] = COMMANDS, *, only_listed: bool = False) -> typer.Typer:
    """Build the typer application with just these commands, since importing them all would slow every start.

    With `only_listed`, the commands are stubs for the top-level help, and none is imported.
    """
    app = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in commands:
        register = partial(app.command, name, cls=_HelpByTopic, short_help=COMMANDS[name])
        if only_listed:
            register()(lambda: None)
        else:
            module = importlib.import_module(f"mmaptool.cli.{name.replace('-', '_')}")
            register(**getattr(module, "SETTINGS", {}))(module.command)
    return app


def main() -> None:
    """Run the command line of this process, and exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if set(_START_JOBS).isdisjoint(sys.argv[1:3]):
        # numpy would start a thread on each core, which spins for a while, and no command multiplies matrices.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_OF_START_UP)
    code = run(sys.argv[1:])
    if code == _INTERRUPTED:
        sys.stdout.flush()
        os._exit(code)  # an orderly exit would wait for threads that are still reading
    gc.freeze()  # or Python searches every module for garbage on its way out, for a fifth of a short command's time
    sys.exit(code)


def run(arguments: list[str]) -> Any:
    """Run a command line, and return its exit code. Any error becomes a message with a hint, and the code 2."""
    only_listed = arguments in _NO_COMMAND  # without any, the shell may be asking for completions
    own, rest = _split_own_words(arguments or ["--help"])
    debug = "--debug" in own
    arguments = [word for word in own if word != "--debug"] + rest
    if debug:
        _show_log()
    _show_warnings()
    # Loading only the command that was named keeps start-up short.
    named = [name for name in COMMANDS if arguments[:1] == [name]]
    try:
        if named and named[0] not in _WITHOUT_NUMPY:
            _require_room_for_numpy()
        app = build_app(named or COMMANDS, only_listed=only_listed)
        return app(arguments, prog_name="mmaptool", windows_expand_args=False, standalone_mode=False) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as stop:
        # typer and rich answer a closed pipe with 1, which here means a negative answer.
        return _BROKEN_PIPE if isinstance(stop.__context__, BrokenPipeError) else stop.code
    except Exception as error:
        if debug:
            _print_traceback(error)
        cause, hint = _cause_and_hint(error, named)
        cause = scrub(cause)
        print_error(cause, hint)
        if "--json" in own:
            with suppress(OSError):
                print_json_failure(cause, hint)
        return 2


def _print_traceback(error: Exception) -> None:
    """Print an error's traceback on stderr. The libraries' errors in it may quote a signed URL, which is left out."""
    import traceback

    print(scrub("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _show_warnings() -> None:
    """Print warnings in our own style.

    Warnings about data are part of the answer, so PYTHONWARNINGS neither hides them nor turns them into errors.
    """
    for category in (UserWarning, RuntimeWarning):
        warnings.simplefilter("default", category)
    warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
    take_warnings()


def _require_room_for_numpy() -> None:
    """Raise MemoryError if `ulimit -v` is too low for numpy to be imported.

    OpenBLAS would otherwise end the process with the exit code 1, which reads as a negative answer.
    """
    if sys.platform == "linux":
        import resource

        if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _NUMPY_FLOOR:
            raise MemoryError


def _show_log() -> None:
    """Print the package's debug messages on stderr, for --debug, with any secrets in them removed."""
    import logging

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(plain(scrub(f"debug: {record.name}: {record.getMessage()}")), file=sys.stderr)

    logging.getLogger("mmaptool").addHandler(Handler())
    logging.getLogger("mmaptool").setLevel(logging.DEBUG)


def _split_own_words(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into mmaptool's own and the rest, such as the command that `watch` or `check` runs.

    Only among the former do `--debug` and `--json` mean anything to us.
    """
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if own[:1] in (["watch"], ["check"]):
        # Their own words are options, each perhaps with a value, so the second of two plain words starts the command.
        for index in range(1, len(own)):
            if not own[index - 1].startswith("-") and not own[index].startswith("-"):
                return arguments[:index], arguments[index:]
    return own, arguments[len(own) :]


def _cause_and_hint(error: BaseException, command: list[str]) -> tuple[str, str | None]:
    """Turn any exception into the `error:` and `hint:` lines that the user sees in place of a traceback.

    `command` holds the command's name, if one was given.
    """
    if not isinstance(error, NoRoomError):
        lack_of_memory = out_of_memory.describe(error)
        if lack_of_memory:
            return lack_of_memory
    if isinstance(error, MmaptoolError):
        return error.cause, error.hint
    if hasattr(error, "format_message"):  # the parser's errors, whose class typer keeps private
        return error.format_message(), " ".join(["see mmaptool", *command, "--help"])
    if isinstance(error, OSError) and error.strerror and isinstance(error.filename, str | os.PathLike):
        return f"{error.filename}: {error.strerror}", "check the path and its permissions"
    if isinstance(error, typer.Abort) and error.__cause__:  # what typer makes of any EOFError
        error = error.__cause__
    return f"{type(error).__name__}: {error}", "run again with --debug for the traceback"
