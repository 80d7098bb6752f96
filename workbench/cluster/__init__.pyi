from .jobs import Workers as Workers
from .pickling import Pickled as Pickled
from .tasks import Tasks as Tasks
from .tasks import WorkersDiedError as WorkersDiedError
from .tasks import alone as alone
