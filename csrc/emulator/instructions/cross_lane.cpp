// Instructions that move values between lanes.
#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

bool has(u64 mask, int lane) { return mask >> lane & 1; }

// Each active lane takes the value of lane `source_of(lane)`, or 0 if that one is inactive.
template <typename SourceOf>
void gather(Wave& wave, const Operand& destination, const Operand& source, SourceOf source_of) {
  const u64 exec = wave.exec();
  const Lanes values = wave.read(source);
  Lanes results{};
  for_each_lane(exec, [&](int lane) {
    const int from = source_of(lane);
    results[lane] = has(exec, from) ? values[from] : 0;
  });
  wave.write(destination, results, exec);
}

int lane_addressed(const Wave& wave, const Instruction& instruction, u32 address) {
  return (address + instruction.modifiers.offset) / 4 % wave.lanes;
}

void pull(Wave& wave, const Instruction& instruction) {
  const Lanes addresses = wave.read(instruction[1]);
  gather(wave, instruction[0], instruction[2],
         [&](int lane) { return lane_addressed(wave, instruction, addresses[lane]); });
}

void push(Wave& wave, const Instruction& instruction) {
  const Lanes addresses = wave.read(instruction[1]);
  const Lanes values = wave.read(instruction[2]);
  Lanes results{};
  for_each_lane(wave.exec(), [&](int lane) {
    results[lane_addressed(wave, instruction, addresses[lane])] = values[lane];
  });
  wave.write(instruction[0], results, wave.exec());
}

void swizzle(Wave& wave, const Instruction& instruction) {
  const u32 pattern = instruction.modifiers.offset;
  if (pattern >> 15) fail("only the swizzles by bit masks are emulated");
  gather(wave, instruction[0], instruction[1], [&](int lane) {
    return (lane & 32) |
           (((lane & field(pattern, 0, 5)) | field(pattern, 5, 5)) ^ field(pattern, 10, 5));
  });
}

void permute_across_rows(Wave& wave, const Instruction& instruction) {
  const u64 picks = wave.scalar(instruction[2]) | u64{wave.scalar(instruction[3])} << 32;
  const bool fetches_inactive = instruction.modifiers.op_sel & 1;
  const bool zero_if_missing = instruction.modifiers.op_sel & 2;
  const u64 available = fetches_inactive ? wave.all_lanes() : wave.exec();
  const Lanes values = wave.source(instruction[1], 0, available);
  Lanes results{};
  u64 enabled = 0;
  for_each_lane(wave.exec(), [&](int lane) {
    const int from = ((lane ^ 16) & ~15) | field(picks, 4 * (lane & 15), 4);
    results[lane] = has(available, from) ? values[from] : 0;
    enabled |= u64{has(available, from) || zero_if_missing} << lane;
  });
  wave.write(instruction[0], results, enabled);
}

// Within each 2 * kRun lanes, the first operand's upper run trades places with the second's lower.
template <int kRun>
void swap_runs(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != wave.all_lanes()) fail("it is emulated only with every lane active");
  wave.source(instruction[0], 0, wave.exec());
  wave.source(instruction[1], 0, wave.exec());
  Lanes& first = wave.destination(instruction[0], 0, wave.exec());
  Lanes& second = wave.destination(instruction[1], 0, wave.exec());
  for (int lane = 0; lane < wave.lanes; ++lane) {
    if (lane & kRun) std::swap(first[lane], second[lane - kRun]);
  }
}

void copy_lane(Wave& wave, const Instruction& instruction, int lane) {
  wave.set_scalar(instruction[0], wave.source(instruction[1], 0, u64{1} << lane)[lane]);
}

void read_lane(Wave& wave, const Instruction& instruction) {
  copy_lane(wave, instruction, wave.scalar(instruction[2]) % wave.lanes);
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
  copy_lane(wave, instruction, wave.exec() ? std::countr_zero(wave.exec()) : 0);
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.scalar(instruction[2]) % wave.lanes;
  wave.destination(instruction[0], 0, u64{1} << lane)[lane] = wave.scalar(instruction[1]);
}

}  // namespace

Lanes read_through_dpp(Wave& wave, const Operand& operand, const Dpp& dpp, Format format,
                       uint64_t& enabled) {
  const u64 exec = wave.exec();
  const Lanes values = wave.read(operand, format);
  Lanes moved{};
  for_each_lane(exec, [&](int lane) {
    const int from = dpp.source[lane];
    const bool exists = from >= 0 && has(exec, from);
    if (exists) moved[lane] = values[from];
    if (!has(dpp.row_mask, lane / 16) || !has(dpp.bank_mask, lane % 16 / 4) ||
        !(exists || dpp.zero_if_missing)) {
      enabled &= ~(u64{1} << lane);
    }
  });
  return moved;
}

void add_cross_lane(Table& table) {
  table.add("ds_bpermute_b32", {pull, "d01", kOffset});
  table.add("ds_permute_b32", {push, "d01", kOffset});
  table.add("ds_swizzle_b32", {swizzle, "d0", kOffset});
  table.add("v_permlanex16_b32", {permute_across_rows, "d012", kOpSel});
  table.add("v_permlane16_swap_b32", {swap_runs<16>, "dx"});
  table.add("v_permlane32_swap_b32", {swap_runs<32>, "dx"});
  table.add("v_readlane_b32", {read_lane, "d01"});
  table.add("v_readfirstlane_b32", {read_first_lane, "d0"});
  table.add("v_writelane_b32", {write_lane, "d01"});
}

}  // namespace sdpa_rocm::emulator
