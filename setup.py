"""The C extension. All else is in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup

ENGINES = "src/tokenmill/tokenizer/engines"
# One build serves every later Python, except those without a GIL, which have no stable ABI.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "tokenmill.tokenizer.engines._bpe",
            sources=[f"{ENGINES}/_bpe.c", f"{ENGINES}/bpe.c"],
            depends=[f"{ENGINES}/bpe.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE else [],
            extra_compile_args=["-O3"],
            py_limited_api=IS_STABLE,
            optional=True,  # without a compiler the install succeeds, and the next engine serves
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
)
