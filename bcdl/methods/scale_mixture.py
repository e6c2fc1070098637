"""What both priors of Bayesian Compression (Louizos, Ullrich and Welling 2017) share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from bcdl.errors import require
from bcdl.methods.base import NoisyLayer, Posterior
from bcdl.methods.divergences import kl_standard_normal
from bcdl.methods.gaussian import gaussian_product, noise_like
from bcdl.methods.mean_field import INITIAL_LOG_VAR, GaussianLayer
from bcdl.methods.products import Plain
from bcdl.torch_internals import BatchNorm


class Tie(NamedTuple):
    """The scales at `ours` in a layer are those at `theirs` in the leader, which may be itself."""

    leader: "ScaleMixture"
    theirs: Tensor
    ours: Tensor


class ScaleMixture(GaussianLayer):
    """w = z * wt, where wt has a standard normal prior and a whole group shares the scale z.

    A group is a dense layer's input feature, or a convolution's output channel with its bias.
    Those that can only be removed together, such as a head's, are tied to one scale.
    A subclass supplies the distribution of z, and its KL in `scale_kl`.
    """

    has_layer_scale = False  # z has a factor of the whole layer, so layers cannot share a z
    normalised = False  # its net has BatchNorm
    _ties: tuple[Tie, ...] = ()
    _leads: Tensor | None = None  # the groups that follow no other; None until the ties are checked

    def __init__(self, layer: Plain, max_variance: float = 1.0, group: str = "auto") -> None:
        super().__init__(layer, max_variance)
        choices = ("auto", "inputs", "outputs")
        require(group in choices, f"group must be one of {', '.join(choices)}, not {group!r}.")
        self.group, self.bias_log_var = group, None
        if self.bias is not None:
            self.bias_log_var = nn.Parameter(torch.full_like(self.bias, self.first_log_var))
        self._group_by(group == "outputs" or (group == "auto" and self.product.spatial_axes > 0))

    def make_scales(self, zeros: Tensor) -> None:
        """Creates the parameters of z, so that its mean is 1. `zeros` has one entry a group."""
        raise NotImplementedError

    def sample_scales(self, noise: Tensor) -> Tensor:
        """z for each example and group, from standard normal noise of that shape."""
        raise NotImplementedError

    def scale_posterior(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, variance and pruning score of z."""
        raise NotImplementedError

    @classmethod
    def scale_kl(cls, layers: Sequence[Self]) -> Tensor:
        """The KL of all these layers' scales."""
        raise NotImplementedError

    @classmethod
    def adapt(cls, model: nn.Module, layers: dict[str, NoisyLayer]) -> None:
        # BatchNorm would undo a scale on the outputs before it, and the net's own outputs stay.
        normalised = any(isinstance(module, BatchNorm) for module in model.modules())
        for layer in layers.values():
            assert isinstance(layer, ScaleMixture)
            layer.normalised = normalised
            if layer.group == "auto" and (normalised or layer.is_last):
                layer._group_by(outputs=False)

    @property
    def ties(self) -> tuple[Tie, ...]:
        """Checked again once the layer has been loaded or moved."""
        if self._ties and (self._leads is None or self._leads.device != self.weight.device):
            self.tie(self._ties)
        return self._ties

    def tie(self, ties: Iterable[Tie]) -> None:
        """Keeps those whose scales are equal, as loaded ones may have been trained apart."""
        device = self.weight.device
        moved = (Tie(tie.leader, tie.theirs.to(device), tie.ours.to(device)) for tie in ties)
        self._ties = tuple(filter(self._is_equal, moved))
        leads = torch.ones(self._groups, dtype=torch.bool, device=device)
        for tie in self._ties:
            leads[tie.ours] = False
        self._leads = leads.nonzero()[:, 0]

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        self._leads = None

    def leading(self, by_group: Tensor) -> Tensor:
        """Without the entries that follow another, so that the KL counts each scale once."""
        return by_group[..., self._leads] if self.ties else by_group

    def sample(self, x: Tensor) -> Tensor:
        moments = (self.weight, self.log_var, self.bias, self.bias_log_var)
        if self.by_outputs:
            return self._scaled(gaussian_product(self.product, x, *moments, logs=True))
        return gaussian_product(self.product, self._scaled(x), *moments, logs=True)

    def posterior(self) -> Posterior:
        scales = self._tied(lambda layer: layer.scale_posterior())
        z_mean, z_variance, score = map(self._along_weight, scales)
        variance = (z_mean**2 + z_variance) * self.log_var.exp() + z_variance * self.weight**2
        bias, bias_score = self.bias, None
        if self.by_outputs and bias is not None:
            bias, bias_score = scales[0] * bias, scales[2]
        return self.unless_held(Posterior(z_mean * self.weight, bias, variance, score, bias_score))

    def kl(self) -> Tensor:
        return self._kl_of([self])

    @classmethod
    def joint_kl(cls, layers: Sequence[Self]) -> Tensor:
        # A user's subclass may have a KL of its own.
        return cls._kl_of(layers) if cls.kl is ScaleMixture.kl else super().joint_kl(layers)

    @classmethod
    def _kl_of(cls, layers: Sequence[Self]) -> Tensor:
        pairs = [(layer.weight, layer.log_var, layer.bias, layer.bias_log_var) for layer in layers]
        moments = [moment for moment in chain(*pairs) if moment is not None]
        return cls.scale_kl(layers) + kl_standard_normal(*moments)

    def constrain(self) -> None:
        super().constrain()
        if self.bias_log_var is not None:
            self.bias_log_var.clamp_(max=self.max_log_var)
        self._follow()

    def draw(self, std: float) -> None:
        for name, parameter in self.named_parameters():
            if "log_var" in name:
                nn.init.normal_(parameter, INITIAL_LOG_VAR, std)
            elif "scale" in name:
                parameter.data += std * torch.randn_like(parameter)
        NoisyLayer.draw(self, std)
        self._follow()

    def _follow(self) -> None:
        """Copies the leaders' parameters, so that a state dict is right without the ties."""
        for leader, theirs, ours in self.ties:
            for own, led in zip(self._by_group(), leader._by_group(), strict=True):
                own.data[..., ours] = led.data[..., theirs]

    def _group_by(self, outputs: bool) -> None:
        self.by_outputs = outputs
        rows, columns = self.weight.shape[:2]
        shape = (rows,) if outputs else (1, columns * self.product.groups)
        self._groups = shape[-1]
        self.make_scales(self.weight.new_zeros(shape))

    def _by_group(self) -> list[Tensor]:
        """The parameters of z that have an entry for each group."""
        scales = (p for name, p in self.named_parameters() if "scale" in name)
        return [parameter for parameter in scales if parameter.shape[-1:] == (self._groups,)]

    def _is_equal(self, tie: Tie) -> bool:
        pairs = zip(self._by_group(), tie.leader._by_group(), strict=True)
        return all(own[..., tie.ours].equal(led[..., tie.theirs]) for own, led in pairs)

    def _tied(self, of: Callable[["ScaleMixture"], Sequence[Tensor]]) -> Sequence[Tensor]:
        """What `of` gives for each group, with its leader's in place of a follower's."""
        found = own = of(self)
        for leader, theirs, ours in self.ties:
            pairs = zip(found, own if leader is self else of(leader), strict=True)
            found = [x.index_copy(-1, ours, led[..., theirs]) for x, led in pairs]
        return found

    def _scaled(self, x: Tensor) -> Tensor:
        """x times z, which is drawn for each example and shared by all positions of a channel."""
        axes = self.product.spatial_axes
        if x.dim() == 2 and not axes and not self.ties:
            return x * self.sample_scales(noise_like(x))
        channels = x.new_empty(x.shape[: x.dim() - axes])

        def drawn(layer: ScaleMixture) -> list[Tensor]:
            like = channels if layer is self else x.new_empty(*channels.shape[:-1], layer._groups)
            return [layer.sample_scales(noise_like(like))]

        (z,) = self._tied(drawn)
        return x * z.view(*channels.shape, *[1] * axes)

    def _along_weight(self, per_group: Tensor) -> Tensor:
        if self.by_outputs:
            matrix = per_group[:, None]
        else:
            matrix = self.product.along_weight(per_group, len(self.weight))
        return matrix.view(*matrix.shape, *[1] * self.product.spatial_axes)
