"""Predicts how long a step takes, from the steps seen so far. Placement and hang detection rest on it."""

from dataclasses import dataclass

_SMOOTHING = 0.2
_SMALL_STEP_TOKENS = 16  # below this a step is bound by reading the weights, not by its tokens
_MAX_SURPRISE = 4.0  # so that one step which spanned a pause of the process does not spoil the model


@dataclass(slots=True)
class StepTime:
    floor_s: float = 0.01
    token_s: float = 0.001

    def predict_s(self, tokens: float) -> float:
        return self.floor_s + tokens * self.token_s

    def observe(self, tokens: float, duration_s: float) -> None:
        duration_s = min(duration_s, _MAX_SURPRISE * self.predict_s(tokens))
        if tokens <= _SMALL_STEP_TOKENS:
            self.floor_s += _SMOOTHING * (duration_s - self.floor_s)
        elif duration_s > 2 * self.floor_s:
            self.token_s += _SMOOTHING * ((duration_s - self.floor_s) / tokens - self.token_s)
