// A wave's accesses that it has not waited for. They are done at once here, but not on a chip.
#pragma once

#include <deque>
#include <vector>

#include "instruction.h"
#include "lds.h"

namespace sdpa_rocm::emulator {

class Unfinished {
 public:
  void reset(int vector_registers);

  // Before an instruction runs. Fails if it touches a register that a load may still write.
  void check(const Instruction& instruction, uint8_t banks) const;
  // After it has run, with what it touched in LDS.
  void note(const Instruction& instruction, uint8_t banks, std::span<const Touch> in_lds, Lds& lds,
            const Clock& clock);

 private:
  struct Access {
    const Instruction* instruction;
    uint64_t number;
    int first = 0;  // of the registers that it writes
    int count = 0;
    std::vector<Touch> copied;
  };
  struct Writer {
    const Instruction* instruction = nullptr;
    uint64_t number = 0;
  };

  std::array<std::deque<Access>, kCounters> queues_;
  std::vector<Writer> writers_;  // the scalar registers, then the vector ones
  uint64_t accesses_ = 0;
};

}  // namespace sdpa_rocm::emulator
