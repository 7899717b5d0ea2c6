"""The kernels that `precompile` would build."""

import argparse

from torch_sdpa_rocm._commands import kernel_batch


def bundle_specs(architecture, options=""):
    parser = argparse.ArgumentParser()
    kernel_batch.add_kernel_arguments(parser)
    return kernel_batch.specs_for(architecture, parser.parse_args(options.split()))
