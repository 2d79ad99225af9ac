"""`mmaptool explain`, on long logs that end in one failure. Sizes are in megabytes."""

import itertools
import json
import os
import random
import subprocess
import uuid

from benchmarking.case import MMAPTOOL, Case, kept, timed

FAILURE = "RuntimeError: unable to write to file </torch_812_3_0>: No space left on device (28)"
PATTERN = "out of memory|bus error|no space left|killed|cannot allocate|too many open files"


def write_log(path, megabytes, line_at):
    """Write the lines that a function gives for each step, and then the failure."""
    generator = random.Random(0)
    steps = itertools.count()
    with open(path, "w", encoding="utf-8", newline="") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(line_at(step, generator) for step in itertools.islice(steps, 1000))
        file.write(f"\n{FAILURE}\n")


def clock(step):
    return f"2025-03-01 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},{step * 7 % 1000:03}"


@kept("training-{}.log")
def training(path, megabytes):
    def line_at(step, generator):
        start = f"[rank{step % 8}]: {clock(step)} INFO"
        if step % 500 == 0:
            return f"{start} Saving a checkpoint to /checkpoints/{generator.getrandbits(48):x}/model.safetensors\n"
        figures = (
            f"loss={generator.random() * 3:.4f} lr={generator.random() / 1e4:.2e} grad_norm={generator.random():.3f}"
        )
        figures += f" tokens/s={generator.randrange(10**5)} memory={generator.random() * 80:.1f}GiB"
        return f"{start} step {step} {figures}\n"

    write_log(path, megabytes, line_at)


@kept("bars-{}.log")
def progress_bars(path, megabytes):
    def line_at(step, generator):
        bar = ("█" * (step % 1000 // 50)).ljust(20)
        end = "\n" if step % 1000 == 999 else "\r"
        figures = f"{step % 1000}/1000 [{generator.random() * 9:.2f}it/s]"
        return f"Epoch {step // 1000}: {step % 1000 // 10}%|\x1b[32m{bar}\x1b[0m| {figures}{end}"

    write_log(path, megabytes, line_at)


@kept("json-{}.log")
def docker_json(path, megabytes):
    def line_at(step, generator):
        text = f"step {step}: loss {generator.random():.5f}, accuracy {generator.random():.3f}\n"
        return json.dumps({"log": text, "stream": "stdout", "time": clock(step)}) + "\n"

    write_log(path, megabytes, line_at)


@kept("requests-{}.log")
def requests(path, megabytes):
    def line_at(step, generator):
        return f"INFO {clock(step)} Finished request {generator.getrandbits(128):032x} in {generator.random():.3f} s\n"

    write_log(path, megabytes, line_at)


@kept("errors-{}.log")
def error_rates(path, megabytes):
    def line_at(step, generator):
        figures = f"loss={generator.random():.4f} top1_error={generator.random():.3f} skill={generator.random():.2f}"
        return f"[rank{step % 8}]: {clock(step)} INFO step {step} {figures}\n"

    write_log(path, megabytes, line_at)


@kept("server-{}.log")
def server(path, megabytes):
    def line_at(step, generator):
        request, trace = uuid.UUID(int=generator.getrandbits(128)), f"{generator.getrandbits(64):016X}"
        event = generator.choice(["Added request", "Scheduled request", "Streaming the answer to", "Finished request"])
        start = f"(Engine pid={4000 + step % 4}) INFO {clock(step)} [engine.py:{step % 900}]"
        return f"{start} {event} cmpl-{request}, trace={trace}\n"

    write_log(path, megabytes, line_at)


@kept("generations-{}.log")
def generations(path, megabytes):
    words = ["the", "a", "of", "and", "to", "in", "answer", "because", "first", "then", "number", "so", "we", "is"]

    def line_at(step, generator):
        return f"[rank{step % 8}]: {clock(step)} Sample {step}: {' '.join(generator.choices(words, k=20))}\n"

    write_log(path, megabytes, line_at)


def explain(source, output):
    """Run the command, which has no function in the Python API. Its start-up is timed too."""
    with open(output, "wb") as file, timed():
        subprocess.run([MMAPTOOL, "explain", source, "--json"], stdout=file, check=True)


def grep(source, output):
    with open(output, "wb") as file, timed():
        subprocess.run(["grep", "-niE", PATTERN, source], stdout=file, env=os.environ | {"LC_ALL": "C"}, check=True)


def same_line(ours, theirs):
    (evidence,) = json.loads(ours.read_text())["findings"][0]["evidence"]
    assert f"{evidence['line']}:{evidence['text']}\n" == theirs.read_text()


def case(title, make, sizes, scales=False):
    return Case(title, make, sizes, call=explain, peers={"grep -iE": grep}, check=same_line, scales=scales)


CASES = {
    "training": case("`explain`, MB of a training log", training, (1, 200), scales=True),
    "bars": case("`explain`, MB of progress bars", progress_bars, (1, 200)),
    "requests": case("`explain`, MB of lines with random ids", requests, (1, 200)),
    "errors": case("`explain`, MB of lines with an error rate", error_rates, (1, 200)),
}
HELD_OUT = {
    "json": case("`explain`, MB of Docker's JSON log", docker_json, (1, 200)),
    "uuids": case("`explain`, MB of a server's log, with UUIDs", server, (1, 200)),
    "samples": case("`explain`, MB of generated text, with no two lines alike", generations, (1, 20)),
}
