"""A refinement that shrinks each weight's scale by the ratio that gives the least error at the model's outputs.

quantmill model.path=m.onnx data.path=calib/ refine._target_=own_refinement.ScaleSearch "+refine.ratios=[1,0.8,0.6]"
"""

from quantmill import State, TorchExecutor


class ScaleSearch:
    def __init__(self, ratios=(1.0, 0.9, 0.8, 0.7)):
        self.ratios = ratios

    def __call__(self, plan, context):
        feeds = list(context.feeds())
        expected = [TorchExecutor(plan, context.device).run(feed, quantized=False) for feed in feeds]

        def error_with(config, scale):
            config.activate(scale, config.zero_point)
            executor = TorchExecutor(plan, context.device)
            pairs = zip(map(executor.run, feeds), expected, strict=True)
            return sum(float((actual[name] - exact[name]).square().sum()) for actual, exact in pairs for name in exact)

        for _, tensor, config in plan.ports():
            if tensor.is_initializer() and config.state is State.ACTIVATED:
                scales = [ratio * config.scale for ratio in self.ratios]
                config.activate(min(scales, key=lambda scale: error_with(config, scale)), config.zero_point)
        return plan
