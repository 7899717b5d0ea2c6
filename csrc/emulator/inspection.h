// What can be told about a program without running it.
#pragma once

#include "program.h"

namespace sdpa_rocm::emulator {

struct Inspection {
  std::vector<std::string> instructions;  // that some path reaches
  std::vector<std::string> unknown;       // why some paths could not be followed
  std::vector<std::string> hazards;
};

// Follows every path from the entry, back edges included. On gfx1250 a WMMA goes on executing
// beside the vector instructions that follow it, and the hardware does not interlock the two.
Inspection inspect(const Program& program);

}  // namespace sdpa_rocm::emulator
