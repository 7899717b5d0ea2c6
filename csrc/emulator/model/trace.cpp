#include "trace.h"

#include <algorithm>
#include <bit>

#include "rates.h"

namespace sdpa_rocm::emulator::model {
namespace {

constexpr int kBankBytes = 4;

int divided_up(int total, int part) { return (total + part - 1) / part; }

// LDS serves an instruction in phases, each for one group of lanes.
std::vector<uint64_t> phases_of(const Chip& chip, int bytes, bool writes) {
  const Rates& rates = rates_of(chip);
  const int width = writes ? rates.lds_write_bytes_per_cycle : rates.lds_banks * kBankBytes;
  const int lanes = std::min<int>(chip.lanes, width / std::bit_ceil<unsigned>(std::max(bytes, 4)));
  const uint64_t first = bytes == 16 && !writes ? rates.lds_wide_read_lanes : low_bits(lanes);
  std::vector<uint64_t> phases;
  for (uint64_t left = low_bits(chip.lanes); left != 0; left &= ~phases.back()) {
    uint64_t& phase = phases.emplace_back();
    for (int lane = 0; lane < chip.lanes; ++lane) {
      phase |= field(first, lane, 1) << (lane ^ std::countr_zero(left));
    }
  }
  return phases;
}

// A phase repeats for each further word that its lanes want from one bank.
void add_phases(Step& step, const Chip& chip, uint64_t exec, std::span<const Touch> touches,
                bool writes) {
  for (const uint64_t phase : phases_of(chip, touches[0].bytes, writes)) {
    std::vector<uint32_t> words;
    auto touch = touches.begin();
    for (uint64_t left = exec; left != 0; left &= left - 1, ++touch) {
      if (!field(phase, std::countr_zero(left), 1) || is_masked_lds_address(touch->address))
        continue;
      for (int i = 0; i < touch->bytes; i += kBankBytes) {
        words.push_back((touch->address + i) / kBankBytes);
      }
    }
    std::ranges::sort(words);
    std::array<int, 64> wanted{};
    for (const uint32_t word : std::span(words.begin(), std::ranges::unique(words).begin())) {
      ++wanted[word % rates_of(chip).lds_banks];
    }
    const int turns = std::max(1, std::ranges::max(wanted));
    step.lds_cycles += turns;
    step.lds_conflict_cycles += turns - 1;
  }
}

}  // namespace

void add_accesses(Step& step, const Instruction& instruction, const Chip& chip, uint64_t exec,
                  std::span<const Touch> in_lds, std::span<const Touch> in_memory) {
  const Rates& rates = rates_of(chip);
  std::vector<uint64_t> sectors;
  for (const Touch& touch : in_memory) {
    step.memory_bytes += touch.bytes;
    sectors.push_back(touch.address / kSectorBytes);
  }
  std::ranges::sort(sectors);
  step.memory_sectors = std::ranges::unique(sectors).begin() - sectors.begin();

  if (!in_lds.empty() && !is_masked_lds_address(in_lds[0].address)) {
    step.lds_address = in_lds[0].address;
  }
  if (instruction.counters.raised != kLds) {
    int bytes = 0;
    for (const Touch& touch : in_lds) bytes += touch.bytes;
    step.lds_cycles = divided_up(bytes, rates.lds_write_bytes_per_cycle);
  } else if (in_lds.empty()) {  // It only moves values between lanes.
    step.lds_cycles = divided_up(chip.lanes, rates.lds_banks);
  } else {
    const size_t lanes = std::popcount(exec);
    for (size_t first = 0; first < in_lds.size(); first += lanes) {
      add_phases(step, chip, exec, in_lds.subspan(first, lanes), !instruction[0].is_written);
    }
  }
}

}  // namespace sdpa_rocm::emulator::model
