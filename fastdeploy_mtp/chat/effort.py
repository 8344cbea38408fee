"""How much thought a request asks for, and how a given template and model can provide it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
# For templates that have no levels of their own. Higher efforts are not limited.
_BUDGETS: dict[Effort | None, int] = {"minimal": 256, "low": 1024, "medium": 4096}


@dataclass(frozen=True)
class ReasoningControls:
    """The variables through which a template lets a request steer thought."""

    switch: str | None = None
    efforts: Collection[Effort] = ()  # the values that its reasoning_effort takes


@dataclass(frozen=True)
class ReasoningRequest:
    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    is_opt_in: bool = False  # The API has thought off unless it is asked for.

    @property
    def wants_thought(self) -> bool | None:
        if self.enabled is False or self.effort == "none":
            return False
        return True if self.enabled or self.effort or self.max_tokens is not None else None

    def template_kwargs(
        self, controls: ReasoningControls, defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The operator's defaults win over the API's, and the request over both."""
        if self.wants_thought is None:
            return {**(_settings(controls, False, None) if self.is_opt_in else {}), **defaults}
        return {**defaults, **_settings(controls, self.wants_thought, self.effort)}

    def budget(self, controls: ReasoningControls) -> int | None:
        """The most tokens of thought, where the template cannot see to what was asked."""
        if self.wants_thought is False:
            return 0
        if self.max_tokens is not None or controls.efforts:
            return self.max_tokens
        return _BUDGETS.get(self.effort)


def _settings(controls: ReasoningControls, is_on: bool, effort: Effort | None) -> dict[str, Any]:
    settings: dict[str, Any] = {controls.switch: is_on} if controls.switch else {}
    if not controls.switch and "none" in controls.efforts:  # Then the level is the switch.
        effort = (effort or "high") if is_on else "none"
    elif not is_on:
        if controls.switch:
            return settings
        is_on, effort = True, "minimal"  # the least thought that it can ask for
    levels = [each for each in reversed(EFFORTS) if each in controls.efforts]
    if effort and (levels := [each for each in levels if (each != "none") == is_on]):
        wanted = EFFORTS.index(effort)
        settings["reasoning_effort"] = min(levels, key=lambda e: abs(EFFORTS.index(e) - wanted))
    return settings
