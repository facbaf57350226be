"""A flat vector of actions in parts, taken apart on the device."""

import torch
from torch import Tensor, nn

from backtrail.base.actions import ActionLayout
from backtrail.ops.policy import categorical, gaussian, log_softmax_over
from backtrail.ops.squashing import squashed_gaussian
from backtrail.ops.td import greedy_action


class Branches(nn.Module):
    """Vectors are [..., size], as the `layout` has them. It has G choices of up to M values each, and D numbers."""

    places: Tensor
    exists: Tensor
    number_places: Tensor
    sources: Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.size, self.n_numbers = layout.size, len(layout.numbers)
        places, exists, numbers = map(torch.tensor, (layout.places, layout.exists, layout.numbers))
        sources = torch.zeros(layout.size, dtype=torch.int64)  # of each entry, among [G × M values, D numbers]
        sources[places[exists]] = exists.flatten().nonzero()[:, 0]
        sources[numbers] = places.numel() + torch.arange(len(numbers))
        for name, index in dict(places=places, exists=exists, number_places=numbers, sources=sources).items():
            self.register_buffer(name, index, persistent=False)

    def by_choice(self, flat: Tensor) -> Tensor:
        """[..., G, M]"""
        return flat.index_select(-1, self.places.flatten()).unflatten(-1, self.places.shape)

    def numbers(self, flat: Tensor) -> Tensor:
        """[..., D]"""
        return flat.index_select(-1, self.number_places)

    def joined(self, by_choice: Tensor, numbers: Tensor | None = None) -> Tensor:
        """The flat vector of these."""
        values = by_choice.flatten(-2)
        return (values if numbers is None else torch.cat([values, numbers], -1)).index_select(-1, self.sources)

    def legal(self, mask: Tensor | None) -> Tensor:
        """[..., G, M], which is false in the padding."""
        return self.exists if mask is None else self.by_choice(mask) & self.exists

    def best(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., G]: the place in the flat vector of each choice's best legal value."""
        return self.places[:, 0] + greedy_action(self.by_choice(values), self.legal(mask))

    def log_prob_and_entropy(
        self, output: Tensor, log_std: Tensor | None, action: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of a policy whose choices are categorical and whose numbers are Gaussian, all independent."""
        log_prob, entropy = categorical(self.by_choice(output), self.by_choice(action).argmax(-1), self.legal(mask))
        if log_std is None:
            return log_prob.sum(-1), entropy.sum(-1)
        density, spread = gaussian(self.numbers(output), log_std, self.numbers(action))
        return log_prob.sum(-1) + density, entropy.sum(-1) + spread

    def soft_action(self, output: Tensor, noise: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """SAC's action and its log-probability, with the numbers drawn by `noise` [..., D] and the choices averaged.

        So each choice's run holds its probabilities, and the choices count for the mean of their entropies, as their
        critics count for the mean of their values. `output` is the flat vector, and then the numbers' log_std.
        """
        log_p = log_softmax_over(self.by_choice(output), self.legal(mask))
        chances = log_p.exp()
        log_prob = (chances * log_p).sum(-1).mean(-1)
        if not self.n_numbers:
            return self.joined(chances), log_prob
        numbers, density = squashed_gaussian(torch.cat([self.numbers(output), output[..., self.size :]], -1), noise)
        return self.joined(chances, numbers), log_prob + density
