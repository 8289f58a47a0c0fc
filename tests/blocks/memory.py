from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """The most that the tensors made by `function` held at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        function()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
