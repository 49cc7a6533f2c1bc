"""Clusters points that are spread over ranks, with NumPy alone.

ringfence run --ranks 4 -- python examples/kmeans.py
"""

import numpy as np

import ringfence

TRUE_CENTRES = np.array([[-4.0, 0.0], [0.0, 4.0], [4.0, 0.0]])
POINTS_PER_RANK = 10_000

with ringfence.Communicator.from_env() as comm:
    random = np.random.default_rng(comm.rank)
    points = random.normal(random.choice(TRUE_CENTRES, POINTS_PER_RANK))

    centres = random.normal(TRUE_CENTRES)
    comm.broadcast(centres, root=0)
    for _ in range(10):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        membership = np.eye(len(centres))[nearest]
        sums, counts = membership.T @ points, membership.sum(axis=0)
        comm.all_reduce(sums)
        comm.all_reduce(counts)
        centres = sums / counts[:, None]

    if comm.rank == 0:
        print(f"{counts.sum():.0f} points on {comm.size} ranks have centres")
        print(centres.round(1) + 0.0)
