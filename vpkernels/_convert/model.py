"""`vp.convert` and the module that it returns."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._backends.reference.affine import Rho
from .._options import Approx, activation_for
from ..nn._base import HasRho, Switchable
from ..nn._recurrent import adopt
from .adjoint_run import AdjointRun
from .bytecode import mentions
from .dynamo import prepare_dynamo
from .parameters import checked_weight_var, uncertain_parameters
from .rho_table import RhoTable
from .run import Observer, Run
from .scope import describe
from .shadow import noisy_shadow, resolve_flags, shadow

_RNN_CLASSES = {"LSTM", "GRU", "RNN", "RNNBase"}


class Converted(Switchable):
    """Returns what the model does, with Moments for each floating-point tensor."""

    def __init__(
        self,
        net: nn.Module,
        rho: float,
        approx: Approx,
        method: str,
        weight_var: Mapping[str, Tensor] | None,
        training: Mapping[str, bool] | None,
        outputs: Callable[[Any], Any] | None,
        batch_dim: int,
        max_outputs: int,
    ) -> None:
        super().__init__()
        plain = shadow(net)
        self._plain = (plain,)  # in a tuple, so as not to be a second child with the same weights
        self._training = dict(training or {})
        self._flags = resolve_flags(plain, training)
        self._weight_var = checked_weight_var(plain, weight_var)
        self.approx, self.method, self.training = approx, method, False
        self._outputs, self._batch_dim, self._max_outputs = outputs, batch_dim, max_outputs
        self._warned: set[str] = set()

        self.net = noisy_shadow(plain, self._flags)
        modules = list(self.net.modules())
        scopes: list[Any] = [module.forward for module in modules]
        sites = [site for s in scopes for site in (*s.weight_sites.values(), *s.op_sites.values())]
        self.rho = RhoTable(sites, rho)
        for scope, module in zip(scopes, modules, strict=True):
            if isinstance(module, HasRho) and module.rho.item() != 0:
                for site in scope.weight_sites.values() or scope.op_sites.values():
                    self.rho[site] = module.rho
        # torch.compile refuses torch's recurrent classes, but a forward may test for one.
        if not any(mentions(kind, _RNN_CLASSES) for kind in {type(module) for module in modules}):
            for module in modules:
                adopt(module)
        parameters = uncertain_parameters(self.net, self._weight_var)
        for parameter in parameters.values():
            parameter.module.__dict__[parameter.name] = parameter
        self._gaussian_parameters = list(parameters)

    def train(self, mode: bool = True) -> "Converted":
        """Changes nothing: which modules count as training was settled at conversion."""
        self.training = mode
        return self

    def _call(self, net: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        output = net(*args, **kwargs)
        return output if self._outputs is None else self._outputs(output)

    def _run(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        rhos: Mapping[str, Rho] | None = None,
        observer: Observer | None = None,
        full_covariance: bool = False,
    ) -> tuple[Any, Run]:
        net = self.net
        if rhos is None:
            in_graph = torch.compiler.is_compiling() or torch.cuda.is_initialized()
            rhos = self.rho.tensors if in_graph else self.rho.numbers
        settings: Any = net.forward, rhos, self.approx, observer
        if self.method == "adjoint":
            run: Run = AdjointRun(*settings, self._batch_dim, self._max_outputs, full_covariance)
        else:
            run = Run(*settings)
        return run.execute(lambda *a, **k: self._call(net, a, k), args, kwargs), run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._propagation_on:
            return self._call(self._plain[0], args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            prepare_dynamo()
        output, run = self._run(args, kwargs)
        if not torch.compiler.is_compiling():
            self._warn_about(run)
        return output

    def covariance(self, *args: Any, **kwargs: Any) -> Any:
        """For each output, the (rows, K, K) covariance of each row's K flattened values."""
        if self.method != "adjoint":
            raise RuntimeError(
                'the forward method has no covariances; use vp.convert(net, method="adjoint")'
            )
        return self._run(args, kwargs, full_covariance=True)[0]

    def _warn_about(self, run: Run) -> None:
        if not run.sources and not self._gaussian_parameters:
            self._warn_once(
                "certain",
                "nothing in the model is random, so every variance is zero. It needs dropout with "
                "p > 0, a vp.nn noise layer, weight_var or an uncertain input",
            )
        shared = [source for source in run.sources if source[2]]
        if shared and self.method == "forward" and not (self.rho.default or self.rho.keys()):
            path, kind, _ = shared[0]
            self._warn_once(
                "shared",
                f"{describe(path, self.net.get_submodule(path))} shares one {kind} draw among many "
                "elements, which ρ = 0 takes as independent, so variances can be far too small. "
                'Run vp.calibrate, or convert with method="adjoint"',
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=6)


def convert(
    net: nn.Module,
    *,
    rho: float = 0.0,
    approx: Approx = "exact",
    method: Literal["forward", "adjoint"] = "forward",
    weight_var: Mapping[str, Tensor] | None = None,
    training: Mapping[str, bool] | None = None,
    outputs: Callable[[Any], Any] | None = None,
    batch_dim: int = 0,
    max_outputs: int = 256,
) -> Converted:
    """A module that is called like `net` and returns the mean and variance of its MC dropout.

    It shares `net`'s parameters and leaves `net` as it is.

    rho: the ρ of every site that `vp.calibrate` has not fitted.
    method: "forward" is one pass; "adjoint" keeps correlations, for one more pass per output value.
    weight_var: posterior variances of linear and convolution parameters, by parameter name.
    training: module paths to run as in training (True) or evaluation (False), where it is unclear.
    outputs: a function of torch ops applied to `net`'s result, to choose what is returned.
    batch_dim: the outputs' batch axis, for the adjoint method.
    max_outputs: the most values per row that the adjoint method takes on.
    """
    activation_for(None, approx)
    if method not in ("forward", "adjoint"):
        raise ValueError(f'method must be "forward" or "adjoint", got {method!r}')
    with torch.inference_mode(False):
        return Converted(
            net, rho, approx, method, weight_var, training, outputs, batch_dim, max_outputs
        )
