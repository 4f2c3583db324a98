"""The one thing that pyproject.toml cannot say: two C modules that the package can do without."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup


def extension(folder, name):
    return Extension(
        f"fabric_pg.{folder.replace('/', '.')}.{name}",
        sources=sorted(glob(f"src/fabric_pg/{folder}/*.c")),
        depends=sorted(glob(f"src/fabric_pg/{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        py_limited_api=True,
        # Without contraction, every processor rounds alike.
        extra_compile_args=[
            "-std=c11",
            "-O3",
            "-ffp-contract=off",
            "-fvisibility=hidden",
            "-fno-plt",
            "-Wall",
            "-Wextra",
        ],
        optional=True,
    )


# A Python without the GIL has no stable ABI.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    modules = [extension("_transports/shm", "_native"), extension("_process", "_deadman")]
    setup(ext_modules=modules, options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
