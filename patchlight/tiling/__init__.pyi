from .grid import Grid as Grid
from .slide import Slide as Slide
