"""backtrail export"""

from pathlib import Path

import click

from backtrail.cli.evaluate import head_option, load_agent, model_option


@click.command()
@click.argument("run", type=Path)
@click.option("--out", type=Path, required=True, help="The .onnx file to write.")
@click.option("--best", is_flag=True, help="Use best/, not final/.")
@model_option
@head_option
def export(run: Path, out: Path, best: bool, model: str | None, head: str | None) -> None:
    """Export the network of RUN to ONNX. An exported EVA agent is its network without planning."""
    from backtrail.run import export as onnx

    agent = load_agent(run, best, model, head)
    inputs, outputs = onnx.export(agent, out)
    click.echo(f"Wrote {out}, checked against onnxruntime. Inputs: {', '.join(inputs)}. Outputs: {', '.join(outputs)}.")
    if getattr(agent, "memory_weight", 0):
        click.echo("This is the EVA agent's network without planning: its memory is not exported.")
