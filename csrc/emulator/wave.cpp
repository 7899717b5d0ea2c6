#include "wave.h"

#include "floats.h"

namespace sdpa_rocm::emulator {
namespace {

using Kind = Operand::Kind;

constexpr size_t kMostNotes = 4;

bool is_plain(const Operand& operand) {
  return operand.bits == 32 && !operand.absolute && !operand.negated;
}

uint32_t modified(uint32_t value, const Operand& operand, Format format) {
  const int spare = 32 - operand.bits;
  value <<= spare - operand.shift;
  value = operand.extends_sign ? static_cast<int32_t>(value) >> spare : value >> spare;
  const uint32_t sign = format == Format::Word ? 1u << 31 : 1u << 15;
  return (value & ~(operand.absolute ? sign : 0)) ^ (operand.negated ? sign : 0);
}

}  // namespace

Wave::Wave(Surroundings& shared, int id)
    : shared(shared),
      chip(shared.program.chip),
      lanes(chip.lanes),
      flushes_denormals(field(shared.program.kernel.descriptor.resources1, 16, 2) == 0),
      clock{id} {}

void Wave::reset(uint32_t poison) {
  const Program& program = shared.program;
  VectorRegister unwritten{{}, 0};
  unwritten.lanes.fill(poison);
  vectors.assign(program.vector_registers, unwritten);
  scratch.assign((program.kernel.descriptor.scratch_bytes + 3) / 4, unwritten);
  scalars.fill(poison_ = poison);
  scalars_written_.reset();
  next = program.entry;
  scc_bit = poison & 1;
  scc_written_ = is_waiting = has_ended = is_indexing = false;
  banks = 0;
  clock = {clock.wave};
}

// While indexing is on, m0's low byte is added to a vector instruction's first source.
const Instruction& Wave::fetch() {
  const Instruction& stored = *(current = &shared.program.instructions[next]);
  if (!is_indexing || !stored.opcode || !stored.text.starts_with("v_")) return stored;
  indexed_ = {.opcode = stored.opcode,
              .operands = stored.operands,
              .modifiers = stored.modifiers,
              .words = stored.words,
              .address = stored.address,
              .text = stored.text};
  for (Operand& operand : indexed_.operands) {
    if (operand.kind == Kind::Vector && operand.bank_field == 0) {
      operand.first += field(scalar_at(kM0), 0, 8);
    }
  }
  return *(current = &indexed_);
}

void Wave::step() {
  const Instruction& instruction = *current;
  ++next;
  if (!instruction.opcode) fail(instruction.refusal);
  if (instruction.partner) return run_dual(instruction, *instruction.partner);
  instruction.opcode->run(*this, instruction);
}

// Both halves read their sources before either writes.
void Wave::run_dual(const Instruction& first, const Instruction& second) {
  VectorRegister& result = vector_register(first[0], 0);
  VectorRegister held = result;
  first.opcode->run(*this, first);
  std::swap(result, held);
  second.opcode->run(*this, second);
  result = held;
}

void Wave::note_unwritten(const char* place, std::optional<uint64_t> index) {
  auto& notes = shared.unwritten_reads;
  if (notes.size() == kMostNotes) return;
  const std::string reader = current->place();
  if (std::ranges::none_of(notes, [&](const auto& note) { return note.ends_with(reader); })) {
    notes.push_back(join(place, index ? std::to_string(*index) : "", " by ", reader));
  }
}

void Wave::set_exec(uint64_t mask) {
  set_scalar_at(kExec, mask);
  set_scalar_at(kExec + 1, mask >> 32);
}

uint64_t Wave::vcc() { return mask({.kind = Kind::Scalar, .first = kVcc, .count = 2}); }

bool Wave::scc() {
  if (!scc_written_) note_unwritten("scc");
  return scc_bit;
}

void Wave::set_scc(bool value) {
  scc_written_ = true;
  scc_bit = value;
}

uint32_t Wave::scalar_at(int index) {
  if (!scalars_written_.test(index)) note_unwritten("s", index);
  return scalars[index];
}

void Wave::set_scalar_at(int index, uint32_t value) {
  scalars_written_.set(index);
  scalars[index] = value;
}

void Wave::forget_scalar_at(int index) {
  scalars_written_.reset(index);
  scalars[index] = poison_;
}

uint32_t Wave::scalar(const Operand& operand, Format format) {
  uint32_t value = operand.integer;
  if (operand.kind == Kind::Scalar) value = scalar_at(operand.first);
  if (operand.kind == Kind::Real) {
    value = format == Format::Word   ? bits_of(operand.real)
            : format == Format::Half ? Half(operand.real).x
                                     : BFloat16(operand.real).x;
  }
  if (operand.kind == Kind::Vector) fail("a vector register is not emulated in this place");
  return is_plain(operand) ? value : modified(value, operand, format);
}

uint64_t Wave::scalar64(const Operand& operand, bool is_signed) {
  if (operand.kind == Kind::Real) return std::bit_cast<uint64_t>(double{operand.real});
  if (operand.kind == Kind::Scalar) {
    return scalar_at(operand.first) | uint64_t{scalar_at(operand.first + 1)} << 32;
  }
  if (is_signed && operand.is_short_literal) return static_cast<int32_t>(operand.integer);
  return operand.integer;
}

uint64_t Wave::mask(const Operand& operand) {
  return lanes == 64 ? scalar64(operand) : scalar(operand);
}

void Wave::set_scalar(const Operand& operand, uint64_t value) {
  for (int word = 0; word < operand.count; ++word) {
    set_scalar_at(operand.first + word, value >> 32 * word);
  }
}

VectorRegister& Wave::vector_register(const Operand& operand, int word) {
  if (operand.kind != Kind::Vector) fail("only a vector register is emulated in this place");
  const size_t index = operand.vector_index(banks) + word;
  if (index >= vectors.size()) {
    fail("it uses vector register ", index, ", and the descriptor allots ", vectors.size());
  }
  return vectors[index];
}

const Lanes& Wave::source(const Operand& operand, int word, uint64_t used) {
  const VectorRegister& held = vector_register(operand, word);
  if (used & ~held.written) note_unwritten("v", &held - vectors.data());
  return held.lanes;
}

Lanes& Wave::destination(const Operand& operand, int word, uint64_t used) {
  VectorRegister& held = vector_register(operand, word);
  held.written |= used;
  return held.lanes;
}

Lanes Wave::read(const Operand& operand, Format format) {
  Lanes values;
  if (operand.kind != Kind::Vector) {
    values.fill(scalar(operand, format));
    return values;
  }
  values = source(operand, 0, exec());
  if (!is_plain(operand)) {
    for (int lane = 0; lane < lanes; ++lane) values[lane] = modified(values[lane], operand, format);
  }
  return values;
}

PerLane<uint64_t> Wave::read64(const Operand& operand, bool is_signed) {
  if (!is_plain(operand)) fail("modifiers of 64-bit operands are not emulated");
  PerLane<uint64_t> values;
  if (operand.kind != Kind::Vector) {
    values.fill(scalar64(operand, is_signed));
    return values;
  }
  const Lanes& low = source(operand, 0, exec());
  const Lanes& high = source(operand, 1, exec());
  for (int lane = 0; lane < lanes; ++lane) values[lane] = low[lane] | uint64_t{high[lane]} << 32;
  return values;
}

void Wave::write(const Operand& operand, const Lanes& values, uint64_t enabled) {
  if (operand.keeps_rest) source(operand, 0, enabled);  // The other half may stay unwritten.
  Lanes& held = destination(operand, 0, enabled);
  if (operand.bits == 32 && enabled == all_lanes()) {
    held = values;
    return;
  }
  const uint32_t part = low_bits(operand.bits) << operand.shift;
  const uint32_t kept = operand.keeps_rest ? ~part : 0;
  for_each_lane(enabled, [&](int lane) {
    held[lane] = (held[lane] & kept) | (values[lane] << operand.shift & part);
  });
}

void Wave::write64(const Operand& operand, const PerLane<uint64_t>& values, uint64_t enabled) {
  for (int word = 0; word < 2; ++word) {
    Lanes& held = destination(operand, word, enabled);
    for_each_lane(enabled, [&](int lane) { held[lane] = values[lane] >> 32 * word; });
  }
}

}  // namespace sdpa_rocm::emulator
