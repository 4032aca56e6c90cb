"""A converted model as built for one state of the user's model and options, and its calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.reference.affine import Rho
from .._compat import is_capturing, is_eager, leaving_modes_clean, version_of
from .._moments import Moments
from .._seeding import seeded
from ..functional._channels import Correction
from ..nn._recurrent import adopt
from .intercept.run import Run
from .intercept.scope import describe
from .intercept.structure import leaves
from .method import Method, Observer, Reading
from .methods.adjoint.method import Adjoint
from .methods.forward.channels import PerChannel
from .methods.forward.method import Forward
from .methods.sampling.loop import looped
from .methods.sampling.method import Sampling
from .methods.sampling.tape import KeptValue
from .noise.bytecode import names_in
from .noise.check import checked_plan, lock, unclear
from .noise.draws import Drawer, copied
from .noise.flags import Flag
from .noise.parameters import gaussian_parameters, posteriors
from .options import Options
from .private_copy import PrivateCopy, Snapshot, check_modules, first_plan, is_scripted, plain_copy
from .stored import rates_of

_RNN_CLASSES = {"LSTM", "GRU", "RNN", "RNNBase"}


def _form(args: tuple, kwargs: dict[str, Any]) -> tuple:
    """What is known to choose a code path before the call is made."""
    switches = (bool, str, type(None))
    values = *args, *kwargs.values()
    return *kwargs, *[v if type(v) in switches else getattr(v, "ndim", 0) for v in values]


def _has_values(inputs: Any) -> bool:
    tensors = [x.mean if isinstance(x, Moments) else x for x in leaves(inputs)]
    return not any(t.is_meta or is_capturing(t) for t in tensors)


class Estimator:
    def __init__(self, net: nn.Module, options: Options) -> None:
        self.net, self.options, self.is_sampled = net, options, options.method == "sampling"
        check_modules(net, self.is_sampled)
        self.snapshot, self.plain = Snapshot(net), plain_copy(net, shares_scripts=True)
        self.has_scripts = any(map(is_scripted, net.modules()))
        self.plan = self.guess = first_plan(net, options)
        self.copy = PrivateCopy(net, self.guess, is_lasting=True)
        modules = [scope.module for scope in self.copy.scopes]
        # torch.compile refuses torch's recurrent classes, but a forward may test for one.
        if not any(_RNN_CLASSES & names_in(module) for module in modules):
            for module in modules:
                adopt(module)
        self.gaussians = gaussian_parameters(self.copy.root, options.weight_var)
        python = [module for module in net.modules() if not is_scripted(module)]
        self.rates = [(vars(m), name, rate) for m in python for name, rate in rates_of(m).items()]
        self.children = [
            (m._modules, name, child)
            for m in python
            for name, child in m._modules.items()
            if not isinstance(child, nn.RNNBase)  # which torch.compile will not so much as read
        ]
        self.forms: set[tuple] = set()  # and the paths, that have been checked
        self.paths: set[frozenset] = set()
        self.warnings: dict[str, str] = {}
        self.chains: list[Drawer] = []  # a copy for each sample, if state is kept between calls
        self.is_batchable, self.calls = True, 0
        self.versions: list[
            tuple[Tensor, int | None]
        ] = []  # of state that the copy no longer shares
        self.doubt = self._doubt()

    def is_outdated(self) -> bool:
        is_reset = any(version_of(tensor) != version for tensor, version in self.versions)
        return is_reset or self.snapshot.differs_beyond_flags()

    def depend_on_the_model(self) -> None:
        """Reading them makes torch.compile trace again when a noise rate or a layer changes."""
        for attributes, name, rate in self.rates:
            assert attributes[name] == rate
        for children, name, child in self.children:
            assert children[name] is child

    def _doubt(self) -> str | None:
        """Why the guess cannot be used unchecked."""
        unsure = [path for path, flag in self.guess.flags.items() if flag is Flag.AMBIGUOUS]
        if not unsure:
            return None
        return (
            f"{describe(unsure[0], self.net.get_submodule(unsure[0]))} {unclear(unsure)}. "
            "Or call the converted model once before compiling it, which finds out"
        )

    def check(self, inputs: Any) -> bool:
        """Returns whether other noise is on now."""
        found = (
            checked_plan(self.net, self.options, inputs, self.guess)
            if _has_values(inputs)
            else None
        )
        if found is None:
            return False
        plan, warning = found
        if plan.fault is not None and not self.is_sampled:
            raise plan.fault
        active = plan.for_sampling() if self.is_sampled else plan
        has_changed = active.flags != self.copy.plan.flags
        self.plan, self.doubt = plan, None
        self.copy.follow(active)
        self.versions = [
            (t, version_of(t)) for t in active.written if not isinstance(t, nn.Parameter)
        ]
        self.warnings |= {"departure": warning} if warning else {}
        if has_changed:
            self.paths.clear()
        return has_changed or (self.is_sampled and active.needs_loop)

    def _run(
        self, method: Method, inputs: Any, observer: Observer | None, then: Any = None
    ) -> tuple[Any, Run]:
        def call(*args: Any, **kwargs: Any) -> Any:
            output = self.copy.root(*args, **kwargs)
            output = output if self.options.outputs is None else self.options.outputs(output)
            return output if then is None else then(output)

        run = Run(self.copy, method, self.options.approx, observer)
        return run.execute(call, inputs, posteriors(self.gaussians)), run

    def checked(
        self, inputs: Any, estimate: Callable[[], tuple[Any, Run | None]]
    ) -> tuple[Any, Run | None]:
        """The first call of each form is checked beforehand, and one on a new path afterwards."""
        if not is_eager():
            if self.doubt is not None:
                raise ValueError(self.doubt)
            return estimate()
        form, is_checked = _form(*inputs), False
        if form not in self.forms:
            with lock:
                is_checked = True
                self.check(inputs)
        output, run = estimate()
        self.forms.add(form)
        if run is not None and (path := frozenset(run.path)) not in self.paths:
            if not is_checked and self.check(inputs):
                output, run = estimate()
            self.paths.add(path if run is None else frozenset(run.path))
        return output, run

    def propagate(
        self,
        inputs: Any,
        rhos: Mapping[str, Rho],
        terms: Mapping[str, Correction] | None = None,
        observer: Observer | None = None,
        reading: Reading | None = None,
        keeps_graph: bool = False,
    ) -> tuple[Any, Any]:
        def estimate() -> tuple[Any, Run]:
            method: Method
            if self.options.method == "adjoint":
                method = Adjoint(rhos, self.options, reading)
            elif terms:
                method = PerChannel(terms, rhos, keeps_graph, reading)
            else:
                method = Forward(rhos, keeps_graph, reading)
            return self._run(method, inputs, observer, reading and reading.pick)

        return self.checked(inputs, estimate)

    def batched(
        self, inputs: Any, method: Sampling, observer: Observer | None = None, then: Any = None
    ) -> tuple[Any, Run] | None:
        """None if the model cannot be batched. If it fails in itself, the loop will say so."""
        plan = self.copy.plan
        if self.is_batchable and not (plan.needs_loop or plan.keeps_state):
            try:
                with torch.no_grad():
                    return self._run(method, copied(inputs), observer, then)
            except KeptValue:
                raise
            except Exception:
                pass
        return None

    def sample(
        self, inputs: Any, then: Any = None, batch_dim: int | None = None, seed: int | None = None
    ) -> tuple[Any, Run | None]:
        """The moments of what `then` makes of the output, or given `batch_dim` its covariance."""
        samples, seed = self.options.samples, self.options.seed if seed is None else seed

        def estimate() -> tuple[Any, Run | None]:
            with seeded(seed):
                if found := self.batched(inputs, Sampling(samples, batch_dim), None, then):
                    return found
            plan, draw = self.copy.plan, self.drawing(inputs)
            self.calls += plan.keeps_state  # noise that adds up over calls must not repeat
            with seeded(None if seed is None else seed + self.calls, is_global=plan.needs_loop):
                output = looped(lambda i: then(draw(i)) if then else draw(i), samples, batch_dim)
            self.versions = [(tensor, version_of(tensor)) for tensor, _ in self.versions]
            self.is_batchable = False
            return output, None

        return leaving_modes_clean(lambda: self.checked(inputs, estimate), lambda: None)

    def drawing(self, inputs: Any) -> Callable[[int], Any]:
        plan = self.copy.plan
        if not plan.keeps_state:
            drawer = Drawer(self.net, plan, self.options)
            return lambda _: drawer.draw(*inputs)
        if not self.chains:
            self.chains = [
                Drawer(self.net, plan, self.options) for _ in range(self.options.samples)
            ]
        return lambda index: self.chains[index].draw(inputs[0], inputs[1], starts_afresh=False)

    def written_back(self) -> None:
        """After `load_state_dict(assign=True)`, which rebinds the copy's tensors."""
        for scope in self.copy.scopes:
            original = self.net.get_submodule(scope.path)
            for name, tensor in (*scope.module._parameters.items(), *scope.module._buffers.items()):
                if isinstance(tensor, Tensor) and getattr(original, name, None) is not tensor:
                    setattr(original, name, tensor)
