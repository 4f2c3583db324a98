"""The one thing that pyproject.toml cannot say: a C module that the package can do without."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

SHARED_MEMORY = Extension(
    "fabric_pg._transports.shm._native",
    sources=sorted(glob("src/fabric_pg/_transports/shm/*.c")),
    depends=sorted(glob("src/fabric_pg/_transports/shm/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    # Without contraction, every processor rounds alike.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-fno-plt", "-Wall", "-Wextra"],
    optional=True,
)

# A Python without the GIL has no stable ABI.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[SHARED_MEMORY], options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
