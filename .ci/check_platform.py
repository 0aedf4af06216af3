"""Say at once what pip would take minutes to find out. This has to run on old Pythons too."""

import platform
import sys

if tuple(map(int, platform.python_version_tuple()[:2])) < (3, 11):
    sys.exit(
        f"pyrocrl needs Python 3.11 or later, and this is {platform.python_version()}. Run make PYTHON=python3.11."
    )
if (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
    sys.exit(
        "PyTorch has no recent wheels for an Intel Python on macOS. On Apple silicon, pass an arm64 Python as PYTHON=. "
        "On an Intel Mac, install pytorch from conda-forge, and run pip install . in that environment."
    )
if platform.system() == "Linux":
    print(
        "On Linux, PyTorch's usual wheels bring about 3 GB of CUDA libraries. Without a GPU you can skip them: set "
        "PIP_EXTRA_INDEX_URL to the index of CPU builds that PyTorch's installation guide names."
    )
