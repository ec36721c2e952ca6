from setuptools import setup

# The extension uses CPython's full API, so it must not be tagged abi3.
setup(cffi_modules=["core/build.py:ffi"])
