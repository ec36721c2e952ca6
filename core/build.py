"""Describes `pyobserver._core` to cffi. setup.py names this script."""

from pathlib import Path

from cffi import FFI

# setuptools wants paths relative to the project, and runs from there.
SOURCES = Path("csrc")

PREAMBLE = """
#include "channel.h"
#include "journal/retention.h"
#include "journal/saver.h"
#include "journal/scanner.h"
#include "open_runs.h"
#include "platform.h"
#include "ring.h"

/* py_module.c has the real entry point, which calls cffi's and then adds the CPython types. */
#define PyInit__core init_cffi_module
"""

ffi = FFI()
ffi.cdef(Path("core/declarations.h").read_text(encoding="utf-8"))
ffi.set_source(
    "pyobserver._core",
    PREAMBLE,
    # The client is for programs without Python.
    sources=sorted(str(path) for path in SOURCES.rglob("*.c") if path.parent.name != "client"),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    include_dirs=[str(SOURCES / "include")],
    define_macros=[("_CFFI_NO_LIMITED_API", None)],
    py_limited_api=False,
    # The last two make calls between our files, and into CPython, direct.
    extra_compile_args=["-std=c11", "-O2", "-fvisibility=hidden", "-fno-plt"],
)
