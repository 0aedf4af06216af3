"""``help()`` of every public class names its options and attributes, and gives an example that works."""

import doctest
import inspect
import re
from functools import cache, partial

import numpy as np
import pyro
import pytest
import torch
from torch import nn

import pyrocrl as crl
from pyrocrl.docstrings import documented

PUBLIC = {
    f"{module.__name__}.{name}": kind
    for module in (crl, crl.signatures, crl.models, crl.inference, crl.diagnostics, crl.datasets)
    for name in module.__all__
    if inspect.isclass(kind := getattr(module, name)) and not issubclass(kind, BaseException)
}
ESTIMATORS = [name for name in PUBLIC if name.count(".") == 1]
MODULES = [name for name, kind in PUBLIC.items() if issubclass(kind, nn.Module)]

pytestmark = pytest.mark.filterwarnings("ignore")


def unnamed(names, kind):
    """The names that head no entry of the docstring. A mention in prose or in the example does not count."""
    entries = re.findall(r"^([\w*, ]+)\n    ", inspect.cleandoc(kind.__doc__), re.MULTILINE)
    return set(names) - set(re.findall(r"\w+", " ".join(entries)))


@cache
def run_example(name):
    """The example's failures as text, and the instances of the class that it made. Fits are slow, so it runs once."""
    kind, made, failures = PUBLIC[name], [], []
    construct = kind.__init__

    def recording(self, *args, **kwargs):
        made.append(self)
        construct(self, *args, **kwargs)

    names = {"crl": crl, "torch": torch, "pyro": pyro, "np": np}
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, name, None, 0)
    assert example.examples
    with pytest.MonkeyPatch.context() as patch:
        if name in ESTIMATORS or name in MODULES:
            recording.__wrapped__ = construct  # scikit-learn reads the options from the signature
            patch.setattr(kind, "__init__", recording)
        if issubclass(kind, crl.signatures.Signature):
            # The estimators' examples train in full. The signatures' get a short run, to save time, and a seed.
            patch.setattr(crl, "CausalRepresentation", partial(crl.CausalRepresentation, max_steps=50, random_state=0))
        doctest.DocTestRunner(verbose=False).run(example, out=failures.append)
    return "".join(failures), made


@pytest.mark.parametrize("name", PUBLIC)
def test_every_option_is_documented(name):
    options = inspect.signature(PUBLIC[name]).parameters.keys() - {"args", "kwargs"}
    assert not unnamed(options, PUBLIC[name])


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_passes(name):
    assert "\nExamples\n--------\n" in inspect.cleandoc(PUBLIC[name].__doc__)
    failures, _ = run_example(name)
    assert not failures, failures


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_fitted_attribute_is_documented(name):
    model = run_example(name)[1][0]
    fitted = [each for each in dir(model) if re.fullmatch(r"[a-z]\w*_", each) and hasattr(model, each)]
    assert fitted
    assert not unnamed(fitted, PUBLIC[name])


@pytest.mark.parametrize("name", MODULES)
def test_every_attribute_of_a_module_is_documented(name):
    module = run_example(name)[1][0]
    own = [each for each in set(dir(module)) - set(dir(nn.Module())) if not each.startswith("_")]
    assert not unnamed([each for each in own if not inspect.isroutine(getattr(module, each))], PUBLIC[name])


def test_shared_text_follows_the_constructor_and_yields_to_the_subclass():
    class Base:
        """A base.

        Parameters
        ----------
        first
            Shared.
        second
            Shared.
        unused
            Shared.
        """

    @documented(Base)
    class Child(Base):
        """A child.

        Parameters
        ----------
        second
            Its own.
        """

        def __init__(self, first, second):
            pass

    assert Child.__doc__ == "A child.\n\nParameters\n----------\nfirst\n    Shared.\nsecond\n    Its own."
