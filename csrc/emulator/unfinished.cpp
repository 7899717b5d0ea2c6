#include "unfinished.h"

namespace sdpa_rocm::emulator {
namespace {

bool is_register(const Operand& operand) {
  return operand.kind == Operand::Kind::Scalar || operand.kind == Operand::Kind::Vector;
}

int index_of(const Operand& operand, uint8_t banks) {
  const bool is_vector = operand.kind == Operand::Kind::Vector;
  return is_vector ? kScalarRegisters + operand.vector_index(banks) : operand.first;
}

}  // namespace

void Unfinished::reset(int vector_registers) {
  queues_ = {};
  writers_.assign(kScalarRegisters + vector_registers, {});
}

void Unfinished::check(const Instruction& instruction, uint8_t banks) const {
  const std::optional<Counter> own = instruction.counters.raised;
  for (const Operand& operand : instruction.operands) {
    if (!is_register(operand)) continue;
    const int first = index_of(operand, banks);
    const int end = std::min<int>(first + operand.count, writers_.size());
    for (int index = first; index < end; ++index) {
      const Instruction* load = writers_[index].instruction;
      if (!load) continue;
      // Loads of one kind arrive in order, so the later one wins.
      if (operand.is_written && own == load->counters.raised && own != kScalar) continue;
      fail("it ", operand.is_written ? "writes" : "reads", " the destination of ", load->place(),
           " without waiting for it");
    }
  }
  if (instruction.partner) check(*instruction.partner, banks);
}

void Unfinished::note(const Instruction& instruction, uint8_t banks, std::span<const Touch> in_lds,
                      Lds& lds, const Clock& clock) {
  const CounterUse& use = instruction.counters;
  if (use.raised) {
    Access access{&instruction, ++accesses_};
    if (use.copies_into_lds) {
      access.copied.assign(in_lds.begin(), in_lds.end());
      lds.begin_copy(access.copied);
    } else if (instruction[0].is_written && is_register(instruction[0])) {
      access.first = index_of(instruction[0], banks);
      access.count = instruction[0].count;
      std::fill_n(&writers_[access.first], access.count, Writer{&instruction, access.number});
    }
    queues_[*use.raised].push_back(std::move(access));
  }
  if (!use.limits) return;
  for (int counter = 0; counter < kCounters; ++counter) {
    auto& queue = queues_[counter];
    if ((*use.limits)[counter] == kAnyCount) continue;
    for (; queue.size() > (*use.limits)[counter]; queue.pop_front()) {
      const Access& access = queue.front();
      lds.end_copy(access.copied, clock);
      for (Writer& writer : std::span(&writers_[access.first], access.count)) {
        if (writer.number == access.number) writer = {};
      }
    }
  }
}

}  // namespace sdpa_rocm::emulator
