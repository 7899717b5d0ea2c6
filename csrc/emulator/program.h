// One kernel of a code object, decoded.
#pragma once

#include "chip.h"
#include "code_object/code_object.h"
#include "instruction.h"

namespace sdpa_rocm::emulator {

struct Program {
  // `listing` is the disassembly of the whole code object.
  Program(const code_object::CodeObject& file, const std::string& symbol, std::string_view listing);

  size_t index_at(uint64_t address) const;

  // How many workgroups a compute unit holds at once; 0 if one does not fit.
  int resident_workgroups(uint32_t threads, uint32_t dynamic_lds_bytes) const;
  int waves_in(uint32_t threads) const { return (threads + chip.lanes - 1) / chip.lanes; }

  const Chip& chip;
  code_object::Kernel kernel;
  std::string name;      // the symbol, demangled
  int vector_registers;  // that the descriptor allots to a wave
  std::vector<Instruction> instructions;
  size_t entry;
};

}  // namespace sdpa_rocm::emulator
