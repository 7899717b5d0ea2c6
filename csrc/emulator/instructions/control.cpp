// Branches, barriers, modes, and the instructions that only affect timing.
#include "../wave.h"
#include "table.h"

namespace sdpa_rocm::emulator {
namespace {

constexpr uint16_t kWorkgroupBarrier = 0xffff;
constexpr uint16_t kReleaseRegistersMessage = 3;
constexpr uint32_t kFirstSource = 1;
constexpr uint64_t kModeRegister = 1;
constexpr uint64_t kSchedulingRegister = 26;
constexpr uint64_t kFirstTimingBitOfMode = 24;

template <typename Condition>
Opcode branch_if(Condition) {
  const Handler run = [](Wave& wave, const Instruction& instruction) {
    if (Condition{}(wave)) wave.next = *instruction.target;
  };
  return {.run = run, .roles = "*", .flow = Flow::Branch};
}

void jump(Wave& wave, const Instruction& instruction) { wave.next = *instruction.target; }

void jump_to_register(Wave& wave, const Instruction& instruction) {
  wave.next = wave.shared.program.index_at(wave.scalar64(instruction[0]));
}

void get_program_counter(Wave& wave, const Instruction& instruction) {
  wave.set_scalar(instruction[0], instruction.end());
}

void end_program(Wave& wave, const Instruction&) { wave.has_ended = true; }

void check_barrier(uint16_t barrier) {
  if (barrier != kWorkgroupBarrier) fail("named and cluster barriers are not emulated");
}

void signal_barrier(Wave& wave, const Instruction& instruction) {
  check_barrier(wave.scalar(instruction[0]));
  // The hardware counts signals, so a second one would pass for another wave's.
  if (wave.clock.signals++ > wave.clock.waits) fail("it signals the barrier twice with no wait");
}

void wait_at_barrier(Wave& wave, const Instruction& instruction) {
  check_barrier(instruction.immediate());
  wave.is_waiting = true;
}

void signal_and_wait(Wave& wave, const Instruction&) {
  ++wave.clock.signals;
  wave.is_waiting = true;
}

void set_banks(Wave& wave, const Instruction& instruction) {
  wave.banks = *banks_set_by(instruction);
}

// m0 takes the index in its low byte, and the operands that it applies to in bits 12 to 15.
void start_indexing(Wave& wave, const Instruction& instruction) {
  const uint32_t index = field(instruction.words[0], 0, 8),
                 mode = field(instruction.words[0], 8, 4);
  if (index >= kScalarRegisters || mode != kFirstSource) {
    fail("only the indexing of the first source by a register is emulated");
  }
  wave.set_scalar_at(kM0,
                     (wave.scalars[kM0] & ~0xf0ff) | mode << 12 | (wave.scalar_at(index) & 0xff));
  wave.is_indexing = true;
}

void stop_indexing(Wave& wave, const Instruction&) { wave.is_indexing = false; }

void set_hardware_register(Wave& wave, const Instruction& instruction) {
  const uint64_t which = field(instruction.immediate(), 0, 6);
  const bool is_timing_mode =
      which == kModeRegister && field(instruction.immediate(), 6, 5) >= kFirstTimingBitOfMode;
  if (wave.chip.is_gfx9 || !(is_timing_mode || which == kSchedulingRegister)) {
    fail("this hardware register is not emulated");
  }
  wave.banks = banks_set_by(instruction).value_or(wave.banks);
}

// The mode's bits are not modelled, so a store that depends on them is a fault.
void get_hardware_register(Wave& wave, const Instruction& instruction) {
  if (field(instruction.immediate(), 0, 6) != kModeRegister) {
    fail("this hardware register is not emulated");
  }
  wave.forget_scalar_at(field(instruction.words[0], 16, 7));
}

void send_message(Wave&, const Instruction& instruction) {
  if (instruction.immediate() != kReleaseRegistersMessage) fail("this message is not emulated");
}

void do_nothing(Wave&, const Instruction&) {}

}  // namespace

std::optional<uint8_t> banks_set_by(const Instruction& instruction) {
  if (instruction.opcode->run == set_banks) return instruction.immediate();
  // Any write of the mode register takes the banks from bits 12 to 19, the destination's first.
  if (instruction.opcode->run == set_hardware_register &&
      field(instruction.immediate(), 0, 6) == kModeRegister) {
    return std::rotr(static_cast<uint8_t>(instruction.words[1] >> 12), 2);
  }
  return std::nullopt;
}

void add_control(Table& table) {
  table.add("s_branch", {.run = jump, .roles = "*", .flow = Flow::Jump});
  table.add("s_cbranch_scc0", branch_if([](Wave& wave) { return !wave.scc(); }));
  table.add("s_cbranch_scc1", branch_if([](Wave& wave) { return wave.scc(); }));
  table.add("s_cbranch_vccz", branch_if([](Wave& wave) { return wave.vcc() == 0; }));
  table.add("s_cbranch_vccnz", branch_if([](Wave& wave) { return wave.vcc() != 0; }));
  table.add("s_cbranch_execz", branch_if([](Wave& wave) { return wave.exec() == 0; }));
  table.add("s_cbranch_execnz", branch_if([](Wave& wave) { return wave.exec() != 0; }));
  table.add("s_get_pc_i64", {get_program_counter, "d"});
  table.add("s_set_pc_i64", {.run = jump_to_register, .roles = "0", .flow = Flow::JumpToRegister});
  table.add("s_endpgm", {.run = end_program, .roles = "", .flow = Flow::End});

  table.add("s_barrier", {signal_and_wait, ""});
  table.add("s_barrier_signal", {signal_barrier, "0"});
  table.add("s_barrier_wait", {wait_at_barrier, "*"});

  table.add("s_set_vgpr_msb", {set_banks, "*"});
  table.add("s_set_gpr_idx_on", {start_indexing, "*"});
  table.add("s_set_gpr_idx_off", {stop_indexing, "*"});
  table.add("s_setreg_imm32_b32", {set_hardware_register, "*"});
  table.add("s_getreg_b32", {get_hardware_register, "*"});
  table.add("s_sendmsg", {send_message, "*"});

  // Every access completes at once here. unfinished.h checks that the waits would suffice.
  table.add(
      "s_waitcnt s_wait_alu s_wait_asynccnt s_wait_dscnt s_wait_idle s_wait_kmcnt s_wait_loadcnt "
      "s_wait_loadcnt_dscnt s_wait_storecnt s_wait_storecnt_dscnt s_wait_tensorcnt s_wait_xcnt",
      {do_nothing, "*"});
  table.add(
      "s_nop v_nop s_clause s_delay_alu s_setprio s_version s_prefetch_inst global_prefetch_b8",
      {do_nothing, "*"});
}

}  // namespace sdpa_rocm::emulator
