from .addons.explore.explore import explore as explore, similar as similar
from .addons.review.collect import collect as collect
from .addons.review.view import Viewer as Viewer, view as view
from .errors import (
    InputError as InputError,
    PatchlightError as PatchlightError,
    ScaleError as ScaleError,
    SlideError as SlideError,
    StoppedError as StoppedError,
)
from .pipeline.benchmark import benchmark as benchmark
from .pipeline.calibrate import calibrate as calibrate
from .pipeline.check import CheckReport as CheckReport, check as check
from .pipeline.compare import compare as compare
from .pipeline.demo import demo as demo
from .pipeline.doctor import (
    Finding as Finding,
    Preset as Preset,
    doctor as doctor,
    encoders as encoders,
)
from .pipeline.evaluate import evaluate as evaluate
from .pipeline.export import export as export
from .pipeline.extract import extract as extract, tile as tile
from .pipeline.notebook import plot_heatmap as plot_heatmap, to_anndata as to_anndata
from .pipeline.predict import predict as predict
from .pipeline.reading import (
    Model as Model,
    Prediction as Prediction,
    SlideFeatures as SlideFeatures,
    load_model as load_model,
    read_features as read_features,
    read_scores as read_scores,
    slide_embeddings as slide_embeddings,
)
from .pipeline.result import Result as Result
from .pipeline.status import status as status
from .pipeline.submit import Submission as Submission, submit as submit
from .pipeline.train import run as run, train as train

__version__: str
