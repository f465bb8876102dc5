"""What a training stage says of itself when it has finished."""

from pathlib import Path
from typing import TYPE_CHECKING

from burnish import markdown
from burnish.kinds.stage import Result

if TYPE_CHECKING:
    from burnish.kinds.training import TrainingStage


def training_result(stage: "TrainingStage", metrics: dict[str, float], out: Path | None) -> Result:
    weights = (
        "every weight" if stage.lora is None else "LoRA, merged into `model/`" if stage.save == "model" else "LoRA"
    )
    kept = sorted((one.name for one in out.glob("checkpoints/*")), key=lambda name: (len(name), name)) if out else []
    figures = markdown.table(("figure", "value"), ((name, f"{value:.6g}") for name, value in metrics.items()))
    card = (
        f"Trained from {markdown.escape(stage.model)} on {markdown.escape(stage.data)} ({weights}). "
        f"A `final/` figure is a mean over the last tenth of the steps, on training rows.\n\n{figures}"
    )
    headline = stage.trainer_class().headline
    summary = f"{metrics['steps']} steps, {headline} {metrics[f'final/{headline}']:.3f}"
    if stage.validation:
        summary += f"; kept step {metrics['kept_step']}, at {metrics[f'validation/{headline}']:.3f} on validation"
    also = f" Also kept: {', '.join(kept)}." if kept else ""
    return Result(metrics, f"{card}\n\n{also}".rstrip(), summary + (f".{also}" if kept else ""))
