"""The sparsity that a run has measured, as `dsv plan` assumes it."""

from contextlib import ExitStack
from pathlib import Path

from dsv_train.errors import UserError
from dsv_train.simulation.profile import Profile
from dsv_train.training.saved_model import open_saved


def read_profile(path: Path) -> Profile:
    """path: a run's folder or a checkpoint."""
    with ExitStack() as holds:
        checkpoint = open_saved(path, "plan.profile:", holds, parts=())
    if all(block["predictor_loss"] is None for block in checkpoint.state["blocks"]):
        raise UserError(
            f"plan.profile={path} has no profile, since it ran {checkpoint.config.attention.kind} "
            "attention. Name a run with attention=dsv, or set attention.density in place of a "
            "profile."
        )
    return Profile.of_run(checkpoint.state)
