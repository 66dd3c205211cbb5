"""What the benchmarks that compare methods share: settings without noise, and the cells of their tables."""

from simulated import OFF

from hfmarl.studies.compare_statistics import lead

RIVALS = ("mtl", "ft", "lfs")
LEAD_HEADINGS = ("GSAC's lead over the best of the other learners", "GSAC is")


def quiet_settings(batch):
    """With no noise to drown, far fewer episodes do."""
    return [OFF, f"train.episodes={batch}", "discovery.episodes=1024"]


def row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def heading(cells):
    return f"{row(cells)}\n{'|---' * len(cells)}|"


def with_interval(figures, name="reward", style=".4g"):
    if figures is None or figures[name] is None:
        return "" if figures is None else "diverged"
    interval = "" if figures["low"] is None else f" ({figures['low']:{style}} to {figures['high']:{style}})"
    return f"{figures[name]:{style}}{interval}"


def verdict(gap):
    """By the interval of a paired difference."""
    if gap["low"] is None:
        return "not known"
    return "ahead" if gap["low"] > 0 else "behind" if gap["high"] < 0 else "level"


def best_rival(methods):
    finished = [name for name in RIVALS if methods.get(name, {}).get("reward") is not None]
    return max(finished, key=lambda name: methods[name]["reward"])


def lead_cells(methods):
    rival = best_rival(methods)
    gap = lead(methods["gsac"]["rewards"], methods[rival]["rewards"])
    return f"{with_interval(gap, 'mean', '+.2g')}, `{rival}`", verdict(gap)
