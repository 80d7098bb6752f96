from .jobs import on_workers as on_workers
from .pickling import Parcel as Parcel
from .tasks import KilledWorker as KilledWorker
from .tasks import Tasks as Tasks
from .tasks import alone as alone
from .tasks import threads_of as threads_of
