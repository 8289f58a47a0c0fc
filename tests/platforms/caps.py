"""Run a command in a process of its own, under the kernel's limits on time, memory and files."""

import io
import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout

import psutil

from fgblocks.cli.app import app

SECONDS = 30
SPARE_MEMORY = 1 << 30
# Forked from a server that has imported these, a process starts at once.
LIBRARIES = ["fgblocks.training.fit", "fgblocks.training.train", "sklearn.metrics"]


def run_capped(folder, *arguments, file_size=resource.RLIM_INFINITY):
    """The exit status, and what went to stderr. A command that crashes or hangs raises."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run, folder, list(map(str, arguments)), file_size).result()


def _run(folder, arguments, file_size):
    import torch

    os.chdir(folder)
    torch.set_num_threads(1)  # Every thread counts against the time and the address space.
    sys.dont_write_bytecode = True  # Python would cache a truncated file.
    memory = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = app(arguments, standalone_mode=False)
    return status or 0, errors.getvalue()
