"""Benchmark results as Markdown."""


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ratio(seconds, name):
    times = [t for candidate, t in seconds.items() if candidate == name]
    return f"{times[0] / next(iter(seconds.values())):.2f}" if times else ""


def speed(results):
    columns = ["eager", "eager, cached", "compiled", "compiled, cached"]
    columns = [name for name in columns if any(name in r["seconds"] for r in results)]
    rows = []
    for result in results:
        seconds = result["seconds"]
        floor, time = next(iter(seconds.items()))
        ours, *others = [_ratio(seconds, name) for name in ("ours", *columns)]
        rows.append([result["name"], f"{floor}, {time * 1e3:.3g} ms", f"**{ours}**", *others])
    return _table(["work", "floor", "ours", *columns], rows)


def products(results):
    """The affine map beside its floor: G + 2H, or G + H where ρ = 0."""
    rows = []
    for result in (r for r in results if "G: F.linear" in r["seconds"]):
        seconds = result["seconds"]
        g, h = (min(t for n, t in seconds.items() if n.startswith(p)) for p in ("G:", ("G:", "H:")))
        floor = g + (1 if "ρ = 0" in result["name"] else 2) * h
        rows.append([result["name"], f"**{seconds['ours'] / floor:.2f}**"])
    return _table(["work", "ours, in floors"], rows)


def every_candidate(results):
    rows = []
    for result in results:
        seconds = result["seconds"]
        (floor, time), *others = seconds.items()
        ratios = "; ".join(f"{name} {_ratio(seconds, name)}" for name, _ in others)
        target = f"{result['target']:.3g}" if result["target"] else ""
        rows.append([result["name"], f"{floor}, {time * 1e3:.3g} ms", target, ratios])
    return _table(["work", "floor", "target", "times, in floors"], rows)


def sampling(results):
    columns = ["sampling", "done well", "torch-uncertainty", "baal", "baal, cached", "loop"]
    rows = [[name, *[_ratio(seconds, c) for c in columns]] for name, seconds in results.items()]
    return _table(["30 samples, in plain passes", *columns], rows)


def memory(results):
    def mebibytes(result, kind):
        sizes = [result[kind].get(name) for name in ("ours", "eager")]
        return [f"{size / 2**20:.2f}" if size else "" for size in sizes]

    rows = [[r["name"], *mebibytes(r, "peak"), *mebibytes(r, "saved")] for r in results]
    return _table(["work", "peak, ours", "peak, eager", "kept for backward, ours", "eager"], rows)


def layers(results):
    header = ["layer", "small", "large", "small, with backward", "large, with backward"]
    return _table(header, [[name, *[f"{r:.1f}" for r in row]] for name, row in results.items()])
