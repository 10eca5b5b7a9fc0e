"""NDCG and recall at k, by scikit-learn and by averaging over each tie."""

import numpy as np
from sklearn.metrics import ndcg_score


def ranking_metrics(rows, column, k=10):
    ndcgs, recalls = [], []
    for _, group in rows.groupby(column):
        clicks, scores = group["click"].astype(int).to_numpy(), group["score"].to_numpy()
        if clicks.any():
            ndcgs.append(ndcg_score([clicks], [scores], k=k) if len(group) > 1 else 1)
            above, tied = ((scores[:, None] < scores).sum(1), (scores[:, None] == scores).sum(1))
            recalls.append(((k - above) / tied).clip(0, 1) @ clicks / clicks.sum())
    return {"ndcg": np.mean(ndcgs), "recall": np.mean(recalls), "top_k": k}
