// From the text that LLVM's disassembler prints to instructions.
#pragma once

#include <string_view>

#include "instruction.h"

namespace sdpa_rocm::emulator {

// `line` is "mnemonic operands modifiers // address: words". An instruction that the emulator
// does not know is returned with its refusal, which is raised only if a wave reaches it.
Instruction decode(std::string_view line, int first_accumulator);

// These throw a Fault on what they do not know.
std::optional<Operand> parse_operand(std::string_view token, int first_accumulator);
void apply_modifier(std::string_view token, Instruction& instruction);
int64_t parse_integer(std::string_view text);

}  // namespace sdpa_rocm::emulator
