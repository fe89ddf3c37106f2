"""Kills a writer before each of its changes to the disk in turn."""

import gc
import os
import signal
import sys
from itertools import count

import torch

_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}


def killed_at(step, folder, work):
    """Runs `work` in a child that gets SIGKILL before its change number `step` to `folder`. False if it got through.

    The middle of a `torch.save` counts as a change too.
    """
    if (child := os.fork()) == 0:
        steps, save = count(), torch.save

        def reached():
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        def watch(event, args):
            inside = event in _CHANGES and (str(folder) in str(args[0]) or not os.path.isabs(str(args[0])))
            if inside and (event != "open" or args[2] & os.O_CREAT):
                reached()

        def save_in_halves(content, file):
            save(content, file)
            file.flush()
            file.truncate(file.tell() // 2)
            reached()
            file.seek(0)
            save(content, file)

        try:
            torch.set_num_threads(1)  # The parent's threads are not there.
            gc.freeze()  # Nor is its CUDA context, which freeing its garbage might call.
            torch.save = save_in_halves
            sys.addaudithook(watch)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)
