"""Moved to kernels/optimizers/."""

from jagrec.kernels.optimizers.adagrad import RowWiseAdagrad as RowWiseAdagrad
from jagrec.kernels.optimizers.adam import PartialRowWiseAdam as PartialRowWiseAdam
from jagrec.kernels.optimizers.lamb import LAMB as LAMB
