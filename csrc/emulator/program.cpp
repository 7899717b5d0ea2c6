#include "program.h"

#include <cxxabi.h>

#include "decoder.h"

namespace sdpa_rocm::emulator {
namespace {

// Firmware that preloads arguments skips the prologue that would load them.
constexpr uint64_t kPreloadPrologueBytes = 256;

const Chip& find_chip(const std::string& architecture) {
  const auto chip = std::ranges::find(kChips, architecture, &Chip::name);
  if (chip == kChips.end()) fail(architecture, " is not emulated");
  return *chip;
}

std::string demangled(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
  return name ? name.get() : symbol;
}

std::optional<uint64_t> target_address(const std::vector<Instruction>& instructions, size_t index) {
  const Instruction& branch = instructions[index];
  const Flow flow = branch.opcode ? branch.opcode->flow : Flow::Next;
  if (flow == Flow::Branch || flow == Flow::Jump) {
    return branch.end() + 4 * static_cast<int16_t>(branch.immediate());
  }
  if (flow != Flow::JumpToRegister || index < 3) return std::nullopt;
  // LLVM's long branch: read the program counter, add a literal to each half, jump.
  const Instruction* steps = &instructions[index - 3];
  if (steps[0].text.starts_with("s_get_pc_i64") && steps[1].text.starts_with("s_add_co_u32") &&
      steps[1].opcode && steps[1][2].kind == Operand::Kind::Integer) {
    return steps[0].end() + static_cast<int32_t>(steps[1][2].integer);
  }
  return std::nullopt;
}

}  // namespace

Program::Program(const code_object::CodeObject& file, const std::string& symbol,
                 std::string_view listing)
    : chip(find_chip(file.architecture())), kernel(file.kernel(symbol)), name(demangled(symbol)) {
  const code_object::Descriptor& descriptor = kernel.descriptor;
  vector_registers = (field(descriptor.resources1, 0, 6) + 1) * chip.register_granule;
  const int first_accumulator = (field(descriptor.resources3, 0, 6) + 1) * 4;

  std::istringstream lines{std::string(listing)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('\t') && line.find("//") != line.npos) {
      instructions.push_back(decode(line, first_accumulator));
      instructions.back().counters = counter_use(instructions.back(), chip);
    }
  }
  for (size_t i = 0; i < instructions.size(); ++i) {
    try {
      if (const auto target = target_address(instructions, i)) {
        instructions[i].target = index_at(*target);
      }
    } catch (const Fault& refusal) {  // It may be the tail of an instruction that did not decode.
      instructions[i].opcode = nullptr;
      instructions[i].refusal = refusal.what();
    }
  }
  const bool skips_prologue = chip.is_gfx9 && descriptor.preload != 0;
  entry = index_at(kernel.entry + (skips_prologue ? kPreloadPrologueBytes : 0));
}

size_t Program::index_at(uint64_t address) const {
  const auto found = std::ranges::lower_bound(instructions, address, {}, &Instruction::address);
  if (found == instructions.end() || found->address != address) {
    fail("no instruction starts at ", Hex{address});
  }
  return found - instructions.begin();
}

int Program::resident_workgroups(uint32_t threads, uint32_t dynamic_lds_bytes) const {
  const int per_simd = std::min(chip.simd_waves, chip.simd_vector_registers / vector_registers);
  const uint64_t lds_bytes = uint64_t{kernel.descriptor.lds_bytes} + dynamic_lds_bytes;
  return std::min<uint64_t>(per_simd * kSimds / waves_in(threads),
                            chip.lds_bytes / std::max<uint64_t>(lds_bytes, 1));
}

}  // namespace sdpa_rocm::emulator
