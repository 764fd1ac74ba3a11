"""A costly model is simulated and analysed on fewer samples, and still scored on all."""

from unittest import mock

import pytest

from quantmill.stages.verify import work
from quantmill.stages.verify.simulation import SimulationCheck
from tests.support.models import Case, model_from, normal, weight


def verified(outputs, outlier=1):
    """Return the findings, and how many samples were simulated."""
    kernel, x = weight(16, outputs), normal(256, 16)
    kernel[0], x[:, 0] = 0, outlier * x[:, 0]
    model = model_from(f"g (float[N,16] x) => (float[N,{outputs}] y) {{ y = MatMul(x, w) }}", w=kernel)
    case = Case(model, {"x": x})
    with mock.patch.object(SimulationCheck, "add", autospec=True, side_effect=SimulationCheck.add) as add:
        findings = case.verified(plan := case.calibrated(), case.exported(plan))
    return findings, sum(call.args[-1].count for call in add.call_args_list)


@pytest.mark.parametrize(("affordable", "simulated", "analysed"), [(100, 16, 8), (3, 3, 3), (0, 2, 2)])
def test_the_work_of_a_sample_bounds_the_analysis_and_not_the_scores(monkeypatch, affordable, simulated, analysed):
    whole, _ = verified(4096)
    monkeypatch.setattr(work, "_BUDGET", affordable * 16 * 4096)
    findings, count = verified(4096)
    assert (count, findings.details["sensitivity"]["samples"]) == (simulated, analysed)
    assert all(findings.metrics[name] == whole.metrics[name] for name in ("sqnr_db", "agreement"))


def test_few_outputs_and_a_poor_result_get_their_samples_all_the_same(monkeypatch):
    monkeypatch.setattr(work, "_BUDGET", 0)
    findings, simulated = verified(8, outlier=100)
    assert findings.metrics["sqnr_db"] < 20 and (simulated, findings.details["sensitivity"]["samples"]) == (16, 8)
