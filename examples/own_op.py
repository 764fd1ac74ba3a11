"""A torch function for com.microsoft's CDist, so that training reaches the layers before it.

python own_op.py MODEL DATA
"""

import sys

import quantmill


@quantmill.register_op("CDist", domain="com.microsoft")
def cdist(a, b, *, metric="sqeuclidean"):
    squares = (a[:, None] - b).square().sum(-1)
    return squares.sqrt() if metric == "euclidean" else squares


if __name__ == "__main__":
    print(quantmill.quantize(*sys.argv[1:], train="lsq").metrics)
