"""The clock for work that may use other processes, as Vela does."""

import psutil


def cpu_seconds():
    """That of this process and of its children, whether they have ended or not."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))
