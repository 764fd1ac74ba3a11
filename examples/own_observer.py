"""An observer that clips at a number of standard deviations from the mean.

quantmill model.path=m.onnx data.path=calib/ calibration._target_=own_observer.sigma_clip +calibration.width=3
"""


def sigma_clip(histogram, policy, width=4.0):
    left, right, counts = histogram.intervals()
    centres, shares = (left + right) / 2, counts / counts.sum()
    mean = (centres * shares).sum()
    deviation = ((centres - mean) ** 2 * shares).sum().sqrt()
    return max(histogram.low, mean - width * deviation), min(histogram.high, mean + width * deviation)
