"""One rank of a soak round: random collectives, each checked, with one fault somewhere in them."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import tensorflow as tf

import collectives
import devices

seed, fault = int(sys.argv[1]), sys.argv[2]
rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
rng = random.Random(seed)  # the same on every rank
is_victim = rank == rng.randrange(size)
# One fault in five lands in `initialize`.
moment = rng.uniform(0, 0.1) if rng.random() < 0.2 else rng.uniform(0, 1.5)
pause = rng.uniform(0.2, 3)
has_struck = threading.Event()


def strike():
    pid = os.getpid()
    if fault == "kill":
        os.kill(pid, signal.SIGKILL)
    elif fault == "pause":
        subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep {pause:.2f}; kill -CONT {pid}"])
    elif fault == "freeze":
        os.kill(pid, signal.SIGSTOP)
    has_struck.set()


def check(result, expected):
    if not np.array_equal(result, expected):
        print("WRONG RESULT", flush=True)
        sys.exit(1)


if is_victim:
    threading.Timer(moment, strike).start()
devices.initialize()
traced = tf.function(collectives.allreduce, input_signature=[tf.TensorSpec([None])])

is_over = False
while not is_over:
    pattern = (np.arange(int(10 ** rng.uniform(0, 6.3))) % 251 + rng.randrange(99)).astype("f")
    own, root, kind = pattern + rank, rng.randrange(size), rng.randrange(4)
    if kind == 0:
        check(collectives.allreduce(own, "sum"), pattern * size + sum(range(size)))
    elif kind == 1:
        check(np.round(traced(own) * 2), pattern * 2 + size - 1)
    elif kind == 2:
        check(collectives.broadcast(own, root), pattern + root)
    else:
        check(collectives.allgather(own[None]), pattern + np.arange(size, dtype="f")[:, None])
    is_due = has_struck.is_set()
    if is_due and fault == "exit":
        sys.exit()
    if is_due and fault == "delay":
        time.sleep(pause)
    is_over = collectives.allreduce(int(is_due), "max")
print("finished", flush=True)
