"""A torch function for com.microsoft's FastGelu, so that training reaches the layers before it.

python own_op.py MODEL DATA
"""

import sys

from torch.nn import functional

import quantmill


@quantmill.register_op("FastGelu", domain="com.microsoft")
def fast_gelu(x, bias=None):
    return functional.gelu(x if bias is None else x + bias, approximate="tanh")


if __name__ == "__main__":
    print(quantmill.quantize(*sys.argv[1:], train="lsq").metrics)
