// A decoded instruction.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chip.h"
#include "counters.h"
#include "fault.h"

namespace sdpa_rocm::emulator {

class Wave;
struct Instruction;

// Where the named scalar registers lie in a wave's scalar file.
inline constexpr int kVcc = 106;
inline constexpr int kTtmp = 108;
inline constexpr int kM0 = 124;
inline constexpr int kExec = 126;
inline constexpr int kScalarRegisters = 128;

struct Operand {
  enum class Kind : uint8_t { Absent, Scalar, Vector, Integer, Real };

  Kind kind = Kind::Absent;  // "off" and "null" read as zero, and drop what is written
  uint16_t first = 0;        // register; accumulators follow the ordinary vector registers
  uint16_t count = 0;
  uint8_t bank_field = 0;  // which two bits of s_set_vgpr_msb extend `first`
  bool is_written = false;

  // The part of the register that is meant: SDWA's selections, and 16-bit halves.
  uint8_t shift = 0;
  uint8_t bits = 32;
  bool keeps_rest = false;
  bool extends_sign = false;

  bool negated = false;
  bool absolute = false;
  bool is_short_literal = false;  // 32 bits in the instruction, even where it feeds 64
  uint64_t integer = 0;
  float real = 0;

  int vector_index(uint8_t banks) const { return first + 256 * (banks >> 2 * bank_field & 3); }
};

// Data-parallel primitives: the first source comes from another lane, mostly of its row of 16.
struct Dpp {
  std::array<int8_t, kMostLanes> source;  // negative if there is none
  uint8_t row_mask = 15;
  uint8_t bank_mask = 15;
  bool zero_if_missing = false;
};

// The groups of modifiers that an opcode can accept.
enum Accepts : uint32_t {
  kNoModifiers = 0,
  kDpp = 1 << 0,
  kSdwa = 1 << 1,
  kHalves = 1 << 2,  // op_sel picks the halves of 16-bit operands
  kOpSel = 1 << 3,   // op_sel means what the opcode says
  kPacked = 1 << 4,
  kTruthTable = 1 << 5,
  kOffset = 1 << 6,
  kTwoOffsets = 1 << 7,
  kCacheHints = 1 << 8,
  kBuffer = 1 << 9,
  kIntoLds = 1 << 10,
  kScaledOffset = 1 << 11,
  kOperandReuse = 1 << 12,
  kClamp = 1 << 13,
};

// What one lane of a memory instruction moves.
struct Width {
  int bytes = 0;
  bool is_signed = false;
  bool from_high_half = false;
};

enum class Flow : uint8_t { Next, Branch, Jump, JumpToRegister, End };

// How many vector instructions must separate a WMMA from one that depends on it.
struct Spacing {
  int before_wmma;
  int before_vector;
};

using Handler = void (*)(Wave&, const Instruction&);

struct Opcode {
  Handler run;
  // One letter per printed operand. 'd' is written. '0' to '2' are read through that source's
  // register bank, '3' through the destination's. 'x' is read as '0' and written. "*" leaves the
  // operands unparsed, for instructions that are understood from their encoding.
  std::string roles;
  uint32_t accepts = kNoModifiers;
  Width width = {};
  Flow flow = Flow::Next;
  bool is_matrix = false;
  std::optional<Spacing> wmma = std::nullopt;
};

struct Modifiers {
  int32_t offset = 0;
  std::array<uint8_t, 2> offsets = {};
  uint8_t truth_table = 0;
  uint8_t op_sel = 0;
  std::optional<uint8_t> op_sel_hi;  // its default depends on the opcode
  uint8_t neg_lo = 0;
  uint8_t neg_hi = 0;
  bool clamp = false;
  bool offen = false;
  bool idxen = false;
  bool scale_offset = false;
  std::optional<Dpp> dpp;
};

struct Instruction {
  const Opcode* opcode = nullptr;  // null if it cannot be run; `refusal` says why
  std::vector<Operand> operands;
  Modifiers modifiers;
  std::unique_ptr<Instruction> partner;  // the second half of a dual instruction
  std::vector<uint32_t> words;
  uint64_t address = 0;
  std::optional<size_t> target;  // of a branch, as an index into the program
  std::string text;
  std::string refusal;
  CounterUse counters;

  const Operand& operator[](size_t index) const { return operands[index]; }
  std::string_view mnemonic() const { return std::string_view(text).substr(0, text.find(' ')); }
  uint16_t immediate() const { return words[0]; }
  uint64_t end() const { return address + 4 * words.size(); }
  std::string place() const { return join("`", text, "` at ", Hex{address}); }
};

}  // namespace sdpa_rocm::emulator
