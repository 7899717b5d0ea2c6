"""Small kernels written in assembly, for faults and corner cases that no compiler would emit."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from triton._C.libtriton import amd

from torch_sdpa_rocm.testing._disassembler import find_disassembler
from torch_sdpa_rocm.testing._raw_launch import launch

LANES = {"gfx942": 64, "gfx950": 64, "gfx1250": 32}
WAIT = {
    "gfx942": "s_waitcnt 0",
    "gfx950": "s_waitcnt 0",
    "gfx1250": "s_wait_kmcnt 0\n s_wait_loadcnt_dscnt 0",
}

# The body finds the output's address in s[4:5], the input's in s[6:7], and 4 * thread in v1.
SOURCE = """
.text
.globl planted
.p2align 8
.type planted, @function
planted:
  {load} s[4:7], s[0:1], 0
  v_lshlrev_b32 v1, 2, v0
  {wait}
{body}
  s_endpgm

.rodata
.p2align 6
.amdhsa_kernel planted
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_next_free_vgpr {registers}
  .amdhsa_next_free_sgpr 32
  .amdhsa_group_segment_fixed_size 1024
  .amdhsa_private_segment_fixed_size 8
  .amdhsa_float_denorm_mode_32 {denormals}
  {settings}
.end_amdhsa_kernel

.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: planted
    .symbol: planted.kd
    .args:
      - {{.offset: 0, .size: 8, .value_kind: global_buffer}}
      - {{.offset: 8, .size: 8, .value_kind: global_buffer}}
      {hidden}
    .kernarg_segment_size: 32
    .kernarg_segment_align: 8
    .group_segment_fixed_size: 1024
    .private_segment_fixed_size: 8
    .max_flat_workgroup_size: 512
    .wavefront_size: {lanes}
    .sgpr_count: 32
    .vgpr_count: {registers}
.end_amdgpu_metadata
"""


@functools.cache
def assemble(chip, body, registers=64, denormals=3, settings="", hidden=""):
    is_gfx9 = chip != "gfx1250"
    source = SOURCE.format(
        load="s_load_dwordx4" if is_gfx9 else "s_load_b128",
        wait=WAIT[chip],
        body=body,
        registers=registers,
        denormals=denormals,
        settings=f"{'.amdhsa_accum_offset 32' * is_gfx9}\n{settings}",
        hidden=hidden,
        lanes=LANES[chip],
    )
    assembler = find_disassembler().resolve().with_name("llvm-mc")
    with tempfile.TemporaryDirectory() as folder:
        relocatable, linked = Path(folder, "planted.o"), Path(folder, "planted.co")
        options = "--triple=amdgcn-amd-amdhsa", f"--mcpu={chip}", "--filetype=obj"
        subprocess.run(
            [assembler, *options, "-o", relocatable], input=source, text=True, check=True
        )
        amd.link_hsaco(str(relocatable), str(linked))
        return linked.read_bytes()


def run_assembly(chip, body, *, waves=1, output=None, data=None, build=None, **options):
    """Returns the output: by default one int32 per thread."""
    threads = waves * LANES[chip]
    output = torch.zeros(threads, dtype=torch.int32) if output is None else output
    data = torch.arange(threads, dtype=torch.int32) if data is None else data
    options = {
        "arguments": [struct.pack("Q", tensor.data_ptr()) for tensor in (output, data)],
        "block": (threads, 1, 1),
        **options,
    }
    image = assemble(chip, body, **build or {})
    tensors = {"inputs": {"data": data}, "outputs": {"output": output}}
    assert launch(chip, image, "planted", **tensors, **options) == ["planted"]
    return output
