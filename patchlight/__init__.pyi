from .commands.calibrate import calibrate as calibrate
from .commands.check import CheckReport as CheckReport, check as check
from .commands.collect import collect as collect
from .commands.compare import compare as compare
from .commands.demo import demo as demo
from .commands.doctor import Finding as Finding, doctor as doctor
from .commands.encoders import Preset as Preset, encoders as encoders
from .commands.evaluate import evaluate as evaluate
from .commands.explore import explore as explore, similar as similar
from .commands.export import export as export
from .commands.extract import extract as extract, tile as tile
from .commands.notebook import plot_heatmap as plot_heatmap, to_anndata as to_anndata
from .commands.predict import predict as predict
from .commands.reading import (
    Model as Model,
    SlideFeatures as SlideFeatures,
    load_model as load_model,
    read_features as read_features,
    read_scores as read_scores,
    slide_embeddings as slide_embeddings,
)
from .commands.result import Result as Result
from .commands.status import status as status
from .commands.submit import Submission as Submission, submit as submit
from .commands.train import run as run, train as train
from .commands.view import Viewer as Viewer, view as view
from .errors import (
    InputError as InputError,
    PatchlightError as PatchlightError,
    ScaleError as ScaleError,
    SlideError as SlideError,
    StoppedError as StoppedError,
)

__version__: str
