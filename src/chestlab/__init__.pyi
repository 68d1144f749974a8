from .component import Component as Component
from .errors import ChestlabError as ChestlabError
from .experiments.api import adapt as adapt
from .experiments.api import audit as audit
from .experiments.api import compare as compare
from .experiments.api import download as download
from .experiments.api import evaluate as evaluate
from .experiments.api import run as run
from .experiments.api import study as study
from .experiments.api import tune as tune
from .experiments.commands.save_model import save_model as save_model
from .experiments.predict.predictor import Predictor as Predictor

__version__: str
from .experiments.model.lungs import Lungs as Lungs
