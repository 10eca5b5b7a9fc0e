"""A small event log, and each row's history by a plain loop."""

import numpy as np
import pandas as pd

FLAGS = ("--by", "user", "--order", "ts", "--of", "item,kind,click")
START = 1_700_000_000


def event_log(rows, seed=0, users=30, items=50):
    """Draw rows in the order of time, with ties, gaps of any size, and some without a user.

    A user clicks mostly where the last event of theirs was recent, or was of the same kind.
    """
    random, drawn, before, now = np.random.default_rng(seed), [], {}, START
    for _ in range(rows):
        now += int(random.choice([0, 0, 7, 60, 900]))
        user, item = int(users * random.random() ** 2), int(items * random.random() ** 3)
        last = next((row for row in reversed(before.get(user, [])) if row["ts"] < now), None)
        signs = (now - last["ts"] < 3000) + (last["kind"] == f"k{item % 4}") if last else 0
        row = {"user": f"u{user}" if random.random() > 0.02 else None, "ts": now}
        row |= {"item": f"i{item}", "kind": f"k{item % 4}" if random.random() > 0.05 else None}
        drawn.append(row | {"click": int(random.random() < (0.1, 0.7, 0.95)[signs])})
        before.setdefault(user, []).append(drawn[-1])
    return drawn


def with_lists(rows, events, last, of=("item", "kind", "click", "ts")):
    """Give each row the lists of its user's strictly earlier events."""
    by_user = {}
    for event in sorted(events, key=lambda event: event["ts"]):
        by_user.setdefault(event["user"], []).append(event)
    listed = []
    for row in rows:
        own = by_user.get(row["user"], []) if row["user"] else []
        earlier = [event for event in own if event["ts"] < row["ts"]][-last:]
        listed.append(row | {f"{name}_history": [e.get(name) for e in earlier] for name in of})
    return listed


def saved(path, rows):
    frame = pd.DataFrame(rows)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path
