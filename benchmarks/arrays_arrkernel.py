"""The workloads that arrkernel writes with combinators. It runs all others as they stand."""

import numpy as np

import arrkernel as ark


def recurrence(decay, x):
    return ark.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x))[1]


def join_runs(left, right):
    best_l, head_l, tail_l, total_l = left
    best_r, head_r, tail_r, total_r = right
    return (
        max(best_l, best_r, tail_l + head_r),
        max(head_l, total_l + head_r),
        max(tail_r, tail_l + total_r),
        total_l + total_r,
    )


def max_subarray(x):
    gain = np.maximum(x, 0)
    return ark.reduce(join_runs, (gain, gain, gain, x))[0]


def row_entropy(symbols):
    def entropy(row):
        p = np.bincount(row, minlength=64) / len(row)
        return -(p * np.log(p + 1e-12)).sum()

    return ark.map(entropy, symbols)


def cross_entropy(logits, target):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return -(target * (shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))).sum()


def grad_cross_entropy(logits, target):
    return ark.grad(cross_entropy)(logits, target)


def grad_springs(x, left, right):
    return ark.grad(lambda x: np.log(np.cosh(x[left] - x[right])).sum())(x)
