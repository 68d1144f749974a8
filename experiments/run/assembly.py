"""Putting a run's model together from its finished steps."""

from chestlab.experiments.model.model import Model
from chestlab.experiments.model.node import NodeModel
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.weights import final_network


def assemble_model(plan: Plan, context: Context) -> Model:
    """Return the uncalibrated model of the run with this `plan` and `context`. All ranks must call this together."""
    settings = plan.config.evaluation
    nodes = [
        NodeModel.assemble(final_network(step, context), step.stage.head(step, context), settings.mirror)
        for step in plan.last_steps.values()
    ]
    views = [view_of(step, context) for step in plan.last_steps.values()]
    return Model.assemble(plan.target, plan.data.split, nodes, plan.config.recipe, views).use_rule(settings.rule)
