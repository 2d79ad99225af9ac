"""The scripts that `check` is proved on, and a second set that varies their options further."""

import sys
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@dataclass(frozen=True)
class Scenario:
    """`limit` is a cgroup's `memory` or the size of `shm`. `edge` is the limit under which max_workers is tried."""

    name: str
    limit: str
    edge: str
    script: str  # a program, with its arguments; `torchrun` before it gives it two ranks
    options: str = ""  # for check

    def command(self, workers=()):
        launcher = TORCHRUN if self.script.startswith("torchrun ") else []
        program, *arguments = self.script.removeprefix("torchrun ").split()
        changed = ["--workers", *map(str, workers)] if workers else []
        return [sys.executable, *launcher, str(PROGRAMS / f"{program}.py"), *arguments, *changed]


def table(text):
    rows = ([cell.strip() for cell in line.split("|")] for line in text.strip().splitlines())
    return [Scenario(*row) for row in rows]


FURTHER = table("""
thumbnails         | memory | ample | vision --workers 2 --side 96 --batch-size 48 --batches 18
seven-workers      | memory | short | vision --workers 7 --side 144 --batch-size 20 --batches 16
in-process         | memory | ample | vision --workers 0 --data masked --batches 10 --batch-size 28
segmentation       | memory | ample | vision --workers 3 --data masked --side 112 --prefetch 1 --batches 14
detection          | memory | ample | vision --workers 3 --data annotated --batches 20 --batch-size 32
warm-cache  | memory | ample | vision --workers 2 --data cached --batches 14 --batch-size 32 --epochs 2 --persistent
slow-leak          | memory | ample | vision --workers 3 --data leaky --batches 20 --side 144 | --epochs 1
in-memory          | memory | ample | vision --workers 3 --data intensors --batches 20 --batch-size 30
mapped-cgroup      | memory | ample | vision --workers 2 --data mapped --batches 16 --batch-size 36
wide-model         | memory | ample | vision --workers 2 --hidden 14000 --batches 16 --batch-size 4 --side 352
train-and-val      | memory | ample | vision --workers 4 1 --batches 22 --batch-size 26
buffered-stream    | memory | ample | vision --workers 2 --data shards --batches 18 --batch-size 32
speech             | memory | ample | sequences --workers 2 --batches 16 --frames 700
longest-first      | memory | ample | sequences --workers 3 --order falling --batches 18 --frames 600
heavy-tail         | memory | ample | sequences --workers 3 --lengths long-tailed --batches 18 --batch-size 12
piped-batches      | memory | ample | sequences --workers 3 --collate numpy --lengths equal --batches 16 --frames 900
twelve-workers     | shm | short | vision --workers 12 --side 96 --batches 40
one-worker         | shm | ample | vision --workers 1 --prefetch 4
low-prefetch       | shm | short | vision --workers 8 --prefetch 1
deep-prefetch      | shm | ample | vision --workers 2 --prefetch 5 --batches 36
large-images       | shm | short | vision --workers 4 --side 384 --batches 20
small-batches      | shm | ample | vision --workers 4 --batch-size 2 --batches 60
large-decode       | shm | ample | vision --workers 3 --data cropped --batch-size 12
masks-shm          | shm | short | vision --workers 5 --data masked
mapped-file        | shm | ample | vision --workers 3 --data mapped
shared-tensor      | shm | ample | vision --workers 2 --data shared
spawned            | shm | ample | vision --workers 2 --context spawn --batches 16
forkserver         | shm | short | vision --workers 3 --context forkserver --batches 16
spawned-array      | shm | ample | vision --workers 2 --context spawn --data preloaded --batch-size 48 --batches 20
spawned-tensors    | shm | ample | vision --workers 2 --context spawn --data intensors --batch-size 48 --batches 20
three-epochs       | shm | short | vision --workers 4 --epochs 3 --batches 20
persistent         | shm | ample | vision --workers 3 --epochs 3 --persistent --batches 20
cache-per-epoch    | shm | ample | vision --workers 3 --data cached --epochs 2 --batch-size 48
adamw              | shm | ample | vision --workers 2 --hidden 16000 --optimizer AdamW --epochs 2 --batches 16
keeps-labels       | shm | ample | vision --workers 3 --keep-labels
val-heavier        | shm | ample | vision --workers 2 3
val-persistent     | shm | ample | vision --workers 4 2 --epochs 2 --persistent
val-midway         | shm | ample | vision --workers 3 2 --val-every 10
stream             | shm | short | vision --workers 4 --data shards --batches 40
padded-batches     | shm | short | sequences --workers 6 --frames 300 --batch-size 24
long-tailed-shm    | shm | ample | sequences --workers 4 --lengths long-tailed
long-tailed-concat | shm | ample | sequences --workers 3 --lengths long-tailed --collate concatenate
rare-long          | shm | ample | sequences --workers 3 --lengths rare --batches 60
rare-in-order      | shm | ample | sequences --workers 4 --lengths rare --order as-is --batches 60
sorted-rising      | shm | short | sequences --workers 4 --order rising
sorted-falling     | shm | ample | sequences --workers 3 --order falling --lengths long-tailed
sorted-activations | shm | ample | sequences --workers 2 --order rising --hidden 512 --batches 20
buckets            | shm | ample | sequences --workers 3 --order buckets --lengths long-tailed
token-budget       | shm | short | sequences --workers 5 --order budget --lengths long-tailed
lists              | shm | ample | sequences --workers 3 --collate list --epochs 2 --persistent
ranks              | shm | short | torchrun sequences --workers 3 --lengths equal --batches 20
ranks-padded       | shm | ample | torchrun sequences --workers 2 --epochs 2 --persistent --batches 18
ranks-sorted       | shm | ample | torchrun sequences --workers 2 --order rising --batches 20
accelerate         | shm | ample | torchrun with_accelerate --workers 2
own-loader         | shm | ample | with_accelerate --workers 3 --mmaptool
lightning          | shm | ample | with_lightning --workers 3 2
lightning-epochs   | shm | short | with_lightning --workers 5 1 --epochs 2 --persistent
lightning-ranks    | shm | ample | with_lightning --workers 2 1 --devices 2 --val-check-interval 0.5
trainer            | shm | short | with_transformers --workers 4 --accumulate 2
trainer-evaluates  | shm | ample | with_transformers --workers 2 --evaluate epoch --epochs 2
long-images        | shm | ample | vision --workers 3 --batches 300 --side 160 --batch-size 16
long-large         | shm | ample | vision --workers 2 --batches 150 --side 224 --batch-size 64
long-padded        | shm | ample | sequences --workers 3 --batches 300
long-sorted        | shm | ample | sequences --workers 3 --batches 300 --order rising
long-tail          | shm | ample | sequences --workers 3 --batches 300 --lengths long-tailed
""")

PROVED = table("""
jpegs              | memory | ample | modalities --workers 2 --batches 16
jpegs-six-workers  | memory | short | modalities --workers 6 --batches 18 --size 160
jpegs-in-process   | memory | ample | modalities --workers 0 --batches 10 --batch-size 32
jpegs-validated    | memory | ample | modalities --workers 3 2 --batches 18 --size 144
mixup              | memory | ample | modalities --workers 2 --mixup --batches 16 --size 160
video              | memory | ample | modalities --workers 2 --data clips --batch-size 4 --batches 16
video-long-epoch   | memory | ample | modalities --workers 1 --data clips --batch-size 4 --size 96 --batches 70
scans              | memory | ample | modalities --workers 3 --data volumes --batch-size 8 --batches 18
scans-persistent   | memory | ample | modalities --workers 2 --data volumes --size 96 --epochs 2 --persistent
waves              | memory | ample | modalities --workers 2 --data waves --batches 16 --batch-size 16
waves-sorted       | memory | ample | modalities --workers 3 --data waves --order sorted --batches 20 --batch-size 16
graphs             | memory | ample | modalities --workers 3 --data graphs --batches 18 --batch-size 24
coco-like          | memory | ample | vision --workers 2 --data annotated --batches 16 --batch-size 26 --side 144
growing-cache      | memory | ample | vision --workers 3 --data cached --batches 18 --batch-size 28
stacked-start-up   | memory | ample | vision --workers 2 --data stacked --batches 16 --batch-size 30
heavy-model        | memory | ample | vision --workers 3 --hidden 10000 --batches 18 --batch-size 10 --side 224
jpegs-shm          | shm | short | modalities --workers 7 --batches 36
jpegs-long-epoch   | shm | ample | modalities --workers 2 --batches 200 --batch-size 12
jpegs-weighted     | shm | short | modalities --workers 5 --order weighted --batches 30
jpegs-by-steps     | shm | ample | modalities --workers 3 --steps 50
jpegs-far-away     | shm | short | modalities --workers 8 --latency 12 --batches 170 --batch-size 12 --size 96
jpegs-two-loaders  | shm | ample | modalities --workers 4 3 --epochs 2 --batches 20
mixup-shm          | shm | short | modalities --workers 5 --mixup --batches 28
mixup-persistent   | shm | ample | modalities --workers 2 2 --mixup --epochs 2 --persistent --batches 16
video-shm          | shm | short | modalities --workers 4 --data clips --batch-size 6
video-large        | shm | ample | modalities --workers 2 --data clips --batch-size 8 --size 224 --batches 16
scans-shm          | shm | short | modalities --workers 6 --data volumes --batch-size 6 --batches 30
scans-long-epoch   | shm | ample | modalities --workers 2 --data volumes --batch-size 4 --batches 200
waves-shm          | shm | short | modalities --workers 6 --data waves --batches 40
waves-long-epoch   | shm | ample | modalities --workers 2 --data waves --batch-size 8 --batches 200
waves-sorted-shm   | shm | short | modalities --workers 5 --data waves --order sorted --batches 40
waves-two-corpora  | shm | ample | modalities --workers 3 --data waves --concat --order as-is --batches 32
waves-far-away     | shm | ample | modalities --workers 6 --data waves --order sorted --latency 8 --batches 160
waves-validated    | shm | ample | modalities --workers 3 2 --data waves --epochs 2 --batches 20
tokens             | shm | short | modalities --workers 5 --data tokens --batches 30
tokens-sorted      | shm | ample | modalities --workers 2 --data tokens --order sorted
tokens-persistent  | shm | ample | modalities --workers 3 --data tokens --epochs 3 --persistent --batches 18
graphs-shm         | shm | short | modalities --workers 6 --data graphs --batches 36
graphs-by-steps    | shm | ample | modalities --workers 2 --data graphs --steps 60
graphs-weighted    | shm | ample | modalities --workers 4 --data graphs --order weighted --batches 32
masks-long-epoch   | shm | ample | vision --workers 2 --data masked --batches 180 --batch-size 8 --side 112
ten-workers        | shm | short | vision --workers 10 --side 112 --prefetch 3 --batches 48 --batch-size 12
spawned-masks      | shm | ample | vision --workers 2 --context spawn --data masked --batches 14
forkserver-mapped  | shm | ample | vision --workers 2 --context forkserver --data mapped --batches 16
leak-two-epochs    | shm | ample | vision --workers 2 --data leaky --batches 18 --epochs 2 --persistent | --epochs 2
momentum           | shm | ample | vision --workers 3 --hidden 9000 --optimizer RMSprop --epochs 2 --batches 18
val-every-eight    | shm | ample | vision --workers 2 1 --val-every 8 --batch-size 16
stream-of-five     | shm | short | vision --workers 5 --data shards --batches 45 --batch-size 16
rare-padded        | shm | ample | sequences --workers 2 --lengths rare --batches 48 --batch-size 12 --frames 400
tail-falling       | shm | ample | sequences --workers 4 --order falling --lengths long-tailed --frames 700 --batches 44
uniform-buckets    | shm | short | sequences --workers 5 --order buckets --batches 44
ranks-tail         | shm | ample | torchrun sequences --workers 2 --lengths long-tailed --batches 16 --frames 400
ranks-falling      | shm | short | torchrun sequences --workers 3 --order falling --batches 18
accelerate-ranks   | shm | short | torchrun with_accelerate --workers 3
accelerate-own     | shm | short | with_accelerate --workers 5 --mmaptool
lightning-plain    | shm | short | with_lightning --workers 4 1
lightning-midway   | shm | ample | with_lightning --workers 2 2 --val-check-interval 0.25
lightning-ddp      | shm | ample | with_lightning --workers 1 1 --devices 2 --persistent
trainer-steps      | shm | ample | with_transformers --workers 2 --evaluate steps
trainer-persistent | shm | short | with_transformers --workers 5 --epochs 2 --persistent
""")

SETS = {"proved": PROVED, "further": FURTHER}
