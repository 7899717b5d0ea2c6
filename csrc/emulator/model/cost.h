// What issuing an instruction takes, wherever its operands lie.
#pragma once

#include "../instruction.h"

namespace sdpa_rocm::emulator::model {

// In one slot a SIMD issues at most one instruction to each, from different waves.
enum Port : uint8_t { kVectorPort, kScalarPort, kMemoryPort, kNoPort };

struct Cost {
  Port port = kNoPort;
  int cycles = 0;   // until the wave may issue again; a vector instruction holds its port as long
  int latency = 0;  // of the registers that it writes
  int matrix_cycles = 0;
  bool is_packed = false;  // fp32 pairs, which need the matrix pipe's operand paths
  bool signals_barrier = false;
  bool awaits_barrier = false;
  std::optional<int> priority;

  // gfx1250 holds a memory instruction until the vector unit is done, unless the program takes
  // that on itself. It then says how many instructions may be unfinished, and how many memory
  // instructions may not have read their operands.
  bool takes_over_waits = false;
  std::optional<int> most_vector;
  std::optional<int> most_unread;
};

Cost cost_of(const Instruction& instruction, const Chip& chip);

}  // namespace sdpa_rocm::emulator::model
