defaults:
  run:
    shell: bash

env:
  KERNELWRIGHT: @requirement@
  PROJECT: @project@
  # A hosted runner promises 14 GB of disk, for these two and the wheels. A torch that is done
  # makes room for the next. On a larger runner, raise them.
  KERNELWRIGHT_HOME_SIZE: 9G
  KERNELWRIGHT_CACHE_SIZE: 3G
