#include "cost.h"

#include <algorithm>
#include <cstdio>

#include "rates.h"

namespace sdpa_rocm::emulator::model {
namespace {

constexpr int kFp32MatrixFlopsPerCycle = 64;
constexpr int kQuarterRate = 4;

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

Cost matrix_cost(const Instruction& instruction, const Rates& rates) {
  int rows = 0, columns = 0, depth = 0;
  std::sscanf(instruction.text.c_str(), "v_%*4s_f32_%dx%dx%d", &rows, &columns, &depth);
  // An fp32 product leaves no room beside it.
  const bool is_fp32 = instruction.mnemonic().ends_with("f32");
  const int cycles = 2 * rows * columns * depth /
                     (is_fp32 ? kFp32MatrixFlopsPerCycle : rates.matrix_flops_per_cycle);
  return {.port = kVectorPort,
          .cycles = is_fp32 ? cycles : rates.matrix_blocks_vector,
          .latency = rates.matrix_latency,
          .matrix_cycles = cycles};
}

Cost vector_cost(std::string_view name, const Rates& rates) {
  Cost cost{.port = kVectorPort, .cycles = rates.slot, .latency = rates.vector_latency};
  if (starts_with_any(name, {"v_exp_", "v_log_", "v_rcp_", "v_rsq_", "v_sqrt_"})) {
    cost.cycles = rates.transcendental;
    cost.latency = rates.transcendental_latency;
  } else if (starts_with_any(name, {"v_mul_lo_", "v_mul_hi_", "v_mul_u64", "v_mad_u64", "v_mad_i64",
                                    "v_mad_co_", "v_mad_nc_"})) {
    cost.cycles *= kQuarterRate;
  } else if (starts_with_any(name, {"v_permlane16_swap", "v_permlane32_swap"})) {
    cost.cycles *= 2;
  }
  cost.is_packed = starts_with_any(name, {"v_pk_add_f32", "v_pk_mul_f32", "v_pk_fma_f32"});
  return cost;
}

}  // namespace

Cost cost_of(const Instruction& instruction, const Chip& chip) {
  if (!instruction.opcode) return {};
  const Rates& rates = rates_of(chip);
  const std::string_view name = instruction.mnemonic();
  if (instruction.opcode->is_matrix) return matrix_cost(instruction, rates);
  if (name.starts_with("v_")) return vector_cost(name, rates);
  if (!name.starts_with("s_")) return {.port = kMemoryPort, .cycles = rates.slot};

  Cost cost{.cycles = rates.slot};
  const uint16_t bits = instruction.immediate();
  if (name == "s_nop") {
    cost.cycles *= field(bits, 0, 4) + 1;
  } else if (name == "s_delay_alu" || name == "s_set_vgpr_msb") {  // They travel with another.
    cost.cycles = 0;
  } else if (name == "s_setprio") {
    cost.priority = bits;
  } else if (name == "s_wait_alu") {
    if (field(bits, 12, 4) < 15) cost.most_vector = field(bits, 12, 4);
    if (field(bits, 2, 3) < 7) cost.most_unread = field(bits, 2, 3);
  } else if (name.starts_with("s_barrier")) {
    cost.signals_barrier = name != "s_barrier_wait";
    cost.awaits_barrier = name != "s_barrier_signal";
  } else if (!instruction.counters.limits && instruction.opcode->flow == Flow::Next &&
             name != "s_clause") {
    cost.port = kScalarPort;
    cost.takes_over_waits = instruction.text.find("WAVE_SCHED_MODE, 0, 2), 2") != std::string::npos;
  }
  return cost;
}

}  // namespace sdpa_rocm::emulator::model
