"""The losses of MADDPG (Lowe et al. 2017): critics, actors, and each agent's models of the others."""

import numpy as np
import torch
from torch import Tensor

from backtrail.compat.pettingzoo import GONE
from backtrail.learners.team_batch import TeamBatch
from backtrail.nn.device import upload
from backtrail.nn.teams import MaddpgNetwork
from backtrail.ops.mixed_actions import gumbel_softmax, log_prob_and_entropy
from backtrail.ops.td import td_loss
from backtrail.settings.teams import MaddpgSettings

LOG_STD_RANGE = (-3.0, 1.0)


class MaddpgLearner:
    """`choices` [G, N, K] and `box` [N, K] lay out the actions. `modelled` [N, K] marks what the models learn."""

    def __init__(
        self,
        network: MaddpgNetwork,
        target: MaddpgNetwork,
        settings: MaddpgSettings,
        choices: Tensor,
        box: Tensor,
        modelled: Tensor,
    ) -> None:
        self.network, self.target, self.settings = network, target, settings
        self.choices, self.box, self.modelled = choices, box, modelled
        count = len(box)
        self.own = torch.eye(count, dtype=torch.bool, device=box.device)[:, None, None, :, None]  # [N, 1, 1, N, 1]
        self.others = network.modelled.view(count, count - 1)

    def backward(self, batch: TeamBatch, rng: np.random.Generator) -> dict[str, Tensor]:
        """Leave each part's gradient of its own loss, and return the losses and statistics."""
        network, settings, length = self.network, self.settings, len(batch.valid)
        rows, state, legal = batch.trained_rows(), batch.global_state[:length], batch.legal[:length]
        targets, recalled = self.targets(batch, rng), network.recall(*rows)[0]
        q_taken = network.value(recalled, state, batch.action.expand(len(recalled), -1, -1, -1, -1))
        found = {"critic_loss": batch.mean(td_loss(q_taken, targets, settings.loss == "huber"))}
        if network.models is not None:
            found["model_loss"] = self.model_loss(batch)
        torch.stack(list(found.values())).sum().backward()

        logits = network.act(*rows)[0]
        joint = torch.where(
            self.own, self.sample(logits, legal, rng), batch.action
        )  # its own afresh, the peers' as stored
        size = (logits * (self.box | self.choices.any(0))).square().sum(-1)
        found["actor_loss"] = batch.mean(settings.logit_penalty * size - network.value(recalled.detach(), state, joint))
        found["actor_loss"].backward(inputs=list(network.actors.parameters()))
        return {**found, "q_taken_mean": batch.mean(q_taken.detach()), "target_mean": batch.mean(targets)}

    @torch.no_grad()
    def targets(self, batch: TeamBatch, rng: np.random.Generator) -> Tensor:
        target, rows = self.target, (batch.obs, batch.states[1], batch.previous)
        logits = target.act(*rows)[0].expand(len(self.box), -1, -1, -1, -1)  # [N, R, B, N, K]: as each critic has them
        if target.models is not None:
            guessed = self._placed(target.guess(*rows)[0].chunk(2, -1)[0])
            logits = torch.where(self.modelled & ~self.own, guessed, logits)
        actions = self.sample(logits, batch.legal, rng) * (batch.obs[1] != GONE)[..., None]
        return batch.targets(target.value(target.recall(*rows)[0], batch.global_state, actions))

    def model_loss(self, batch: TeamBatch) -> Tensor:
        """`−log p(the others' stored actions) − λ·entropy`, over the modelled entries."""
        logits, log_std = map(self._placed, self.network.guess(*batch.trained_rows())[0].chunk(2, -1))
        marks = self.choices & self.modelled, self.box & self.modelled
        log_prob, entropy = log_prob_and_entropy(
            logits, log_std.clamp(*LOG_STD_RANGE), batch.action, *marks, batch.legal[: len(batch.valid)]
        )
        gain = (log_prob + self.settings.model_entropy * entropy) * ~self.own[..., 0]
        return -batch.mean(gain.sum(0) / (len(self.box) - 1))

    def sample(self, logits: Tensor, legal: Tensor, rng: np.random.Generator) -> Tensor:
        """Actions through which gradients reach the logits."""
        action = logits.tanh() * self.box
        if not len(self.choices):
            return action
        gumbel = -upload(rng.standard_exponential(logits.shape, np.float32), logits.device).clamp_(min=1e-20).log_()
        return action + gumbel_softmax(logits, gumbel, self.choices, legal, self.settings.temperature)

    def _placed(self, guesses: Tensor) -> Tensor:
        """[N, T, B, N − 1, K] as [N, T, B, N, K], with zeros in each agent's own place."""
        places = self.others[:, None, None, :, None].expand_as(guesses)
        return guesses.new_zeros((*guesses.shape[:3], *self.box.shape)).scatter(3, places, guesses)
