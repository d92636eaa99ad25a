from .backends.registry import available_backends as available_backends
from .core.errors import InvalidValueError as InvalidValueError
from .core.errors import ResultTooLargeError as ResultTooLargeError
from .core.planner import Plan as Plan
from .estimators.cross_validation import KNeighborsClassifierCV as KNeighborsClassifierCV
from .estimators.cross_validation import KNeighborsRegressorCV as KNeighborsRegressorCV
from .estimators.explanation import Explanation as Explanation
from .estimators.kneighbors import KNeighborsClassifier as KNeighborsClassifier
from .estimators.kneighbors import KNeighborsRegressor as KNeighborsRegressor
from .estimators.radius import RadiusNeighborsClassifier as RadiusNeighborsClassifier
from .estimators.radius import RadiusNeighborsRegressor as RadiusNeighborsRegressor
from .estimators.samplers import CondensedNearestNeighbors as CondensedNearestNeighbors
from .estimators.samplers import EditedNearestNeighbors as EditedNearestNeighbors
from .estimators.unsupervised import KNeighborsTransformer as KNeighborsTransformer
from .estimators.unsupervised import NearestNeighbors as NearestNeighbors
from .estimators.unsupervised import RadiusNeighborsTransformer as RadiusNeighborsTransformer
from .estimators.unsupervised import kneighbors_graph as kneighbors_graph
from .estimators.unsupervised import radius_neighbors_graph as radius_neighbors_graph
from .index import Index as Index
from .index import pairwise_distances as pairwise_distances
from .index import search as search
from .io.model_file import load as load
from .io.model_file import save as save

__version__: str
