"""Every objective's gradients, computed naively in float64."""

from dataclasses import replace

import numpy as np


def compute_gradients(objective, params, margin, label, weight=None, group_starts=None):
    """Return grad and hess, each [n_outputs, n_rows] like `margin`. Ranking needs all training rows."""
    margin = margin.astype(float)
    y = label.astype(float)
    weight = np.ones(len(y)) if weight is None else weight.astype(float)
    if objective.startswith("rank:"):
        return _compute_ranking_gradients(objective, params, margin[0], y, weight, group_starts)
    if objective.startswith("multi:"):
        p = np.exp(margin - margin.max(axis=0))
        p /= p.sum(axis=0)
        is_class = np.arange(len(margin))[:, None] == y
        return (p - is_class) * weight, np.maximum(abs(p - is_class) * weight, 1e-16)
    if objective == "reg:absoluteerror":
        slope = 0.3 * np.average(abs(y - _compute_median(y, weight)) ** 0.5, weights=weight) ** 2
        objective, params = "reg:pseudohubererror", replace(params, huber_slope=slope)
    grad, hess = _compute_unweighted_gradients(objective, params, margin, y)
    weight = weight * np.where(y == 1, params.scale_pos_weight, 1)
    return grad * weight, hess * weight


def _compute_median(values, weight):
    if (weight == 1).all():
        return np.median(values)
    return np.quantile(values, 0.5, weights=weight, method="inverted_cdf")


def _compute_average_precision(relevance):
    return (relevance * relevance.cumsum() / np.arange(1, len(relevance) + 1)).sum() / relevance.sum()


def _compute_unweighted_gradients(objective, params, m, y):
    ones = np.ones_like(m)
    match objective:
        case "reg:squarederror":
            return m - y, ones
        case "reg:quantileerror":
            return ((m > y) - np.reshape(params.quantile_alpha, (-1, 1))) * (m != y), ones
        case "reg:pseudohubererror":
            scale = 1 + ((m - y) / params.huber_slope) ** 2
            return (m - y) / scale**0.5, scale**-0.5
        case "binary:logistic" | "reg:logistic":
            p = _compute_sigmoid(m)
            return p - y, np.maximum(p * (1 - p), 1e-16)
        case "count:poisson":
            return np.exp(m) - y, (2 * np.exp(m) + y) / 3
        case "reg:gamma":
            return 1 - y / np.exp(m), (1 + 2 * y / np.exp(m)) / 3
        case "reg:tweedie":
            rho = params.tweedie_variance_power
            first, second = np.exp((2 - rho) * m), y * np.exp((1 - rho) * m)
            return first - second, ((3 - rho) * first + rho * second) / 3
    raise ValueError(objective)


def _compute_ranking_gradients(objective, params, score, y, weight, starts):
    grad, hess = np.zeros((2, 1, len(y)))
    group_weights = weight[starts[:-1]] / weight[starts[:-1]].mean()
    for start, stop, group_weight in zip(starts[:-1], starts[1:], group_weights, strict=True):
        rows = slice(start, stop)
        group_gradients = _compute_group_gradients(
            objective, params.lambdarank_num_pair_per_sample, score[rows], y[rows]
        )
        grad[0, rows], hess[0, rows] = group_weight * group_gradients
    return grad, hess


def _compute_group_gradients(objective, top_k, score, y):
    n_rows = len(y)
    y = (y > 0).astype(float) if objective == "rank:map" else y
    order = np.argsort(-score, kind="stable")
    gain = 2**y - 1
    discount = 1 / np.log2(np.arange(n_rows) + 2)
    ideal_dcg = (np.sort(gain)[::-1] * discount)[:top_k].sum()
    grad, hess = result = np.zeros((2, n_rows))
    total = 0
    for i in range(min(top_k, n_rows)):
        for j in range(i + 1, n_rows):
            better, worse = sorted(order[[i, j]], key=lambda row: -y[row])
            if y[better] == y[worse]:
                continue
            score_difference = score[better] - score[worse]
            metric_delta = 1
            if objective == "rank:ndcg":
                metric_delta = (gain[better] - gain[worse]) * (discount[i] - discount[j]) / ideal_dcg
            if objective == "rank:map":
                swapped = y[order]
                swapped[[i, j]] = swapped[[j, i]]
                metric_delta = abs(_compute_average_precision(swapped) - _compute_average_precision(y[order]))
            if score.min() != score.max():
                metric_delta /= abs(score_difference) + 0.01
            pair_gradient = _compute_sigmoid(-score_difference) * metric_delta
            grad[better] -= pair_gradient
            grad[worse] += pair_gradient
            hess[[better, worse]] += 2 * _compute_sigmoid(score_difference) * pair_gradient
            total += 2 * pair_gradient
    return result * (np.log2(1 + total) / total if total else 1)


def _compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))
