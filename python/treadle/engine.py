"""The C++ engine. Importing this takes seconds, so it is imported where it is first needed."""

import warnings

from treadle._build_info import TORCH_VERSION
from treadle.base import errors

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        import torch  # Loads the libraries that the engine links to.
    except (ImportError, OSError) as error:
        raise ImportError(
            f"torch cannot be imported ({error}); install torch=={TORCH_VERSION}", name="treadle"
        ) from error

if (_built := TORCH_VERSION.split("+")[0]) != (_found := str(torch.__version__).split("+")[0]):
    raise ImportError(
        f"treadle was built against torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed; run `pip install torch=={_built}`, or keep yours and install the wheel "
        f"that `make wheel TORCH={_found}` builds in treadle's source",
        name="treadle",
    )

from treadle import _engine
from treadle._engine import *  # noqa: F403

# One `except treadle.InputError` then catches a mistake, whichever side found it.
_engine.InputError.__bases__ = (errors.InputError,)

Loss = _engine.SftLoss | _engine.GrpoLoss | _engine.DpoLoss | _engine.DistillLoss
