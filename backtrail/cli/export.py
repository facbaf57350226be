"""backtrail export"""

from contextlib import nullcontext
from pathlib import Path

import click

from backtrail.cli.evaluate import head_option, load_agent, model_option


@click.command()
@click.argument("run", type=Path)
@click.option("--out", type=Path, required=True, help="The .onnx file to write.")
@click.option("--best", is_flag=True, help="Use best/, not final/.")
@click.option("--without-planning", is_flag=True, help="Export the network even if the agent scores more by planning.")
@model_option
@head_option
def export(run: Path, out: Path, best: bool, without_planning: bool, model: str | None, head: str | None) -> None:
    """Export the network of RUN to ONNX."""
    from backtrail.run import export as onnx

    agent = load_agent(run, best, model, head)
    with agent.without_planning() if without_planning and hasattr(agent, "without_planning") else nullcontext():
        inputs, outputs = onnx.export(agent, out)
    click.echo(f"Wrote {out}, checked against onnxruntime. Inputs: {', '.join(inputs)}. Outputs: {', '.join(outputs)}.")
