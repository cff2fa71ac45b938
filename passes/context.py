"""The state that the passes of one compilation share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from patterns import Editor
from targets import ExecutionPlan, Target

if TYPE_CHECKING:
    from passes.legalization.planner import Planner


@dataclass
class PassContext:
    """The pass manager creates one for each compilation, and passes it to `Pass.run`."""

    editor: Editor
    has_calibration_samples: bool = False
    planners: dict[Target, Planner] = field(default_factory=dict)  # shared, so that no lowering search is repeated
    plan: ExecutionPlan | None = None  # set by the `partition` pass
