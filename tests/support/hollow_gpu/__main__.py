"""In the image, `python3 -m tests.support.hollow_gpu FOLDER RANKS COMMAND...` runs on hollow GPUs.

The word MODEL in the command stands for a small GLM and the flags that serve it. Both are kept in FOLDER.
"""

import os
import sys
from pathlib import Path

from tests.support.hollow_gpu import environment, model

folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
command = [each for word in sys.argv[3:] for each in (model(folder, ranks) if word == "MODEL" else [word])]
os.execvpe(command[0], command, {**os.environ, **environment(folder, ranks)})
