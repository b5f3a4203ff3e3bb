from .bags import Bag as Bag, Batch as Batch, collate as collate
from .base import MILModel as MILModel, Output as Output
from .catalog import ModelSpec as ModelSpec
from .fold import TrainedFold as TrainedFold, train_fold as train_fold
from .inference import (
    BagScores as BagScores,
    aopcr as aopcr,
    explanation as explanation,
    ndcg_at_n as ndcg_at_n,
    score_bags as score_bags,
)
from .objective import Objective as Objective
from .schedule import Schedule as Schedule
from .trainer import Fit as Fit, fit as fit
