"""The C++ engine. Importing this takes seconds, so it is imported where it is first needed."""

import warnings
from typing import TYPE_CHECKING

from treadle import errors
from treadle._build_info import TORCH_VERSION

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        import torch  # Loads the libraries that the engine links to.
    except (ImportError, OSError) as error:
        raise ImportError(
            f"torch cannot be imported ({error}); install torch=={TORCH_VERSION}", name="treadle"
        ) from error

if str(torch.__version__).split("+")[0] != TORCH_VERSION.split("+")[0]:
    raise ImportError(
        f"treadle was built against torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed; install torch=={TORCH_VERSION} or build treadle again",
        name="treadle",
    )

from treadle import _engine
from treadle._engine import *  # noqa: F403

# One `except treadle.InputError` then catches a mistake, whichever side found it.
_engine.InputError.__bases__ = (errors.InputError,)

if not TYPE_CHECKING:

    class GrpoLoss(_engine.GrpoLoss):
        """Keeps its arguments, from which another rank makes the same loss."""

        def __init__(self, **settings):
            super().__init__(**settings)
            vars(self)["_settings"] = settings

        def __setattr__(self, name, value):
            raise AttributeError("a GrpoLoss cannot be changed; make another")
