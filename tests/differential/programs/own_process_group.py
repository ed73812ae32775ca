# builds: openmpi system
# forms: local inside front srun_inside
"""So that it can signal its helpers later. The leader of a session may not."""

import os

os.setpgrp()
print(os.getpgrp() == os.getpid())
