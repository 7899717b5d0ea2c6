#include "workgroup.h"

namespace sdpa_rocm::emulator {
namespace {

constexpr uint64_t kFirstWatchedLap = 1 << 10;
constexpr uint64_t kInstructionsPerInterruptCheck = 1 << 18;

Races races_in(WaveOrder order) {
  if (order == WaveOrder::Lockstep) return Races::Ignored;
  return order == WaveOrder::Paced ? Races::AtPace : Races::All;
}

}  // namespace

Workgroup::Workgroup(const Program& program, const Dispatch& dispatch, GlobalMemory& global,
                     std::span<const uint32_t> arguments)
    : dispatch_(dispatch),
      arguments_(arguments),
      shared_{program, global,
              Lds(program.kernel.descriptor.lds_bytes + dispatch.dynamic_lds_bytes,
                  program.waves_in(dispatch.threads()), races_in(dispatch.order))} {
  for (int id = 0; id < program.waves_in(dispatch.threads()); ++id)
    waves_.emplace_back(shared_, id);
  if (dispatch.order != WaveOrder::Lockstep) unfinished_.resize(waves_.size());
  if (dispatch.is_timed) global.log = &in_memory_;
}

void Workgroup::start(Wave& wave, const Extent& index) const {
  const code_object::Descriptor& descriptor = shared_.program.kernel.descriptor;
  // The descriptor asks for these one by one. All but the arguments' address stay unwritten: the
  // compiler requests the dispatch packet and the queue where it cannot prove them unused.
  constexpr std::array kRegistersOfProperty{4, 2, 2, 2, 2, 2, 1};
  constexpr int kArgumentsProperty = 3;
  int filled = 0;
  for (int property = 0; property < std::ssize(kRegistersOfProperty); ++property) {
    if (!field(descriptor.properties, property, 1)) continue;
    if (property == kArgumentsProperty) {
      const auto address = reinterpret_cast<uint64_t>(arguments_.data());
      wave.set_scalar_at(filled, address);
      wave.set_scalar_at(filled + 1, address >> 32);
    }
    filled += kRegistersOfProperty[property];
  }
  const auto preloaded =
      arguments_.subspan(field(descriptor.preload, 7, 9), field(descriptor.preload, 0, 7));
  for (const uint32_t word : preloaded) wave.set_scalar_at(filled++, word);

  if (wave.chip.is_gfx9) {
    filled = field(descriptor.resources2, 1, 5);
    for (int axis = 0; axis < 3; ++axis) {
      if (field(descriptor.resources2, 7 + axis, 1)) wave.set_scalar_at(filled++, index[axis]);
    }
  } else {
    wave.set_scalar_at(kTtmp + 9, index[0]);
    wave.set_scalar_at(kTtmp + 7, index[1] | index[2] << 16);
    wave.set_scalar_at(kTtmp + 8, wave.clock.wave << 25);
  }

  const uint32_t first = wave.clock.wave * wave.lanes;
  wave.set_exec(low_bits(std::min<int>(wave.lanes, dispatch_.threads() - first)));
  const auto [width, height, depth] = dispatch_.block;
  const uint32_t given = low_bits(10 * (field(descriptor.resources2, 11, 2) + 1));
  for (int lane = 0; lane < wave.lanes; ++lane) {
    const uint32_t thread = first + lane;
    wave.vectors[0].lanes[lane] =
        (thread % width | thread / width % height << 10 | thread / width / height << 20) & given;
  }
  wave.vectors[0].written = wave.exec();
}

void Workgroup::run(const Extent& index, uint32_t poison) {
  shared_.lds.reset(poison);
  shared_.unwritten_reads.clear();
  watches_.assign(waves_.size(), {});
  instructions = matrix_instructions = 0;
  trace.assign(dispatch_.is_timed ? waves_.size() : 0, {});
  for (Unfinished& accesses : unfinished_) accesses.reset(shared_.program.vector_registers);
  for (Wave& wave : waves_) {
    wave.reset(poison);
    start(wave, index);
  }
  for (bool moved = true; moved;) {
    moved = false;
    ++shared_.lds.turn;
    for (Wave& wave : waves_) {
      while (can_run(wave)) {
        advance(wave);
        moved = true;
        if (dispatch_.order != WaveOrder::ToBarrier) break;
      }
    }
  }
  if (!std::ranges::all_of(waves_, &Wave::has_ended)) report_deadlock();
}

bool Workgroup::can_run(Wave& wave) {
  if (wave.has_ended) return false;
  if (wave.is_waiting) {
    // A barrier does not wait for waves that have ended.
    for (const Wave& other : waves_) {
      if (!other.has_ended && other.clock.signals <= wave.clock.waits) return false;
    }
    ++wave.clock.waits;
    wave.is_waiting = false;
  }
  // A spinning wave makes way for the others, unless they need it at a barrier in its loop.
  return !is_spinning(wave) || watches_[wave.clock.wave].signals_seen != wave.clock.signals;
}

void Workgroup::advance(Wave& wave) {
  const size_t position = wave.next;
  try {
    step(wave);
  } catch (const Fault& fault) {
    fail("wave ", wave.clock.wave, ", ", wave.current->place(), ": ", fault.what());
  }
  if (wave.next <= position) watch_loop(wave);
  matrix_instructions += wave.current->opcode->is_matrix;
  if (++instructions % kInstructionsPerInterruptCheck == 0) dispatch_.check_interrupt();
}

void Workgroup::step(Wave& wave) {
  const Program& program = shared_.program;
  if (wave.next >= program.instructions.size()) fail("it runs off the end of the code");
  const Instruction& instruction = wave.fetch();
  model::Step record{.instruction = static_cast<uint32_t>(wave.next), .banks = wave.banks};
  Unfinished* unfinished = unfinished_.empty() ? nullptr : &unfinished_[wave.clock.wave];
  const bool is_logged = dispatch_.is_timed || (unfinished && instruction.counters.copies_into_lds);
  shared_.lds.log = is_logged ? &in_lds_ : nullptr;
  shared_.lds.is_copying = instruction.counters.copies_into_lds;
  in_lds_.clear();
  in_memory_.clear();

  if (unfinished) unfinished->check(instruction, wave.banks);
  wave.step();
  if (unfinished) unfinished->note(instruction, wave.banks, in_lds_, shared_.lds, wave.clock);
  if (!dispatch_.is_timed) return;
  if (instruction.counters.raised) {
    add_accesses(record, instruction, wave.chip, wave.exec(), in_lds_, in_memory_, footprint);
  }
  trace[wave.clock.wave].push_back(record);
}

uint64_t Workgroup::progress() const {
  return shared_.lds.changes() + shared_.global.store_count();
}

bool Workgroup::is_spinning(const Wave& wave) const {
  const LoopWatch& watch = watches_[wave.clock.wave];
  return watch.is_spinning && watch.progress_seen == progress();
}

void Workgroup::watch_loop(const Wave& wave) {
  LoopWatch& watch = watches_[wave.clock.wave];
  if (++watch.laps < kFirstWatchedLap || is_spinning(wave)) return;
  if (std::has_single_bit(watch.laps)) {
    watch = {watch.laps, wave, progress(), wave.clock.signals};
    return;
  }
  watch.is_spinning =
      watch.progress_seen == progress() && watch.seen == static_cast<const Registers&>(wave);
  const auto is_idle = [&](const Wave& other) { return other.has_ended || is_spinning(other); };
  if (std::ranges::all_of(waves_, is_idle)) report_deadlock();
}

void Workgroup::report_deadlock() const {
  std::string stuck;
  for (const Wave& wave : waves_) {
    if (wave.has_ended) continue;
    stuck += join(stuck.empty() ? "" : "; ", "wave ", wave.clock.wave,
                  wave.is_waiting ? " waits at " : " loops for ever at ", wave.current->place());
  }
  fail("a deadlock: ", stuck);
}

}  // namespace sdpa_rocm::emulator
