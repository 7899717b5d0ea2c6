// One wave's state, and its operands as instructions read and write them.
#pragma once

#include <bit>
#include <bitset>

#include "global_memory.h"
#include "lds.h"
#include "program.h"

namespace sdpa_rocm::emulator {

template <typename T>
using PerLane = std::array<T, kMostLanes>;
using Lanes = PerLane<uint32_t>;

template <typename Visit>
void for_each_lane(uint64_t mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

// How an operand is read: this decides what a constant such as 1.0 is, and where the sign lies.
enum class Format : uint8_t { Word, Half, BFloat };

struct VectorRegister {
  Lanes lanes;
  uint64_t written;  // a bit per lane

  bool operator==(const VectorRegister&) const = default;
};

// All that decides what a wave does next, memory aside.
struct Registers {
  size_t next = 0;  // the program counter, as an index into the program
  std::array<uint32_t, kScalarRegisters> scalars = {};
  bool scc_bit = false;
  uint8_t banks = 0;         // set by s_set_vgpr_msb
  bool is_indexing = false;  // set by s_set_gpr_idx_on
  std::vector<VectorRegister> vectors;
  std::vector<VectorRegister> scratch;  // one per dword of each lane's private memory

  bool operator==(const Registers&) const = default;
};

// What the waves of a workgroup share.
struct Surroundings {
  const Program& program;
  GlobalMemory& global;
  Lds lds;
  std::vector<std::string> unwritten_reads;  // the first few
};

class Wave : public Registers {
 public:
  Wave(Surroundings& shared, int id);

  void reset(uint32_t poison);
  const Instruction& fetch();  // sets `current`
  void step();                 // runs it

  uint64_t all_lanes() const { return low_bits(lanes); }
  uint64_t exec() const {
    return (scalars[kExec] | uint64_t{scalars[kExec + 1]} << 32) & all_lanes();
  }
  void set_exec(uint64_t mask);
  uint64_t vcc();
  bool scc();
  void set_scc(bool value);

  uint32_t scalar_at(int index);
  void set_scalar_at(int index, uint32_t value);
  void forget_scalar_at(int index);  // It then counts as unwritten.

  // A scalar register, a pair of them, or a constant.
  uint32_t scalar(const Operand& operand, Format format = Format::Word);
  uint64_t scalar64(const Operand& operand, bool is_signed = false);
  uint64_t mask(const Operand& operand);
  void set_scalar(const Operand& operand, uint64_t value);  // as many words as it has

  // Register `word` of a vector operand, of which the lanes in `used` are read or written.
  const Lanes& source(const Operand& operand, int word, uint64_t used);
  Lanes& destination(const Operand& operand, int word, uint64_t used);
  VectorRegister& vector_register(const Operand& operand, int word);

  // An operand of any kind in every lane, with its selection, absolute value and negation.
  Lanes read(const Operand& operand, Format format = Format::Word);
  PerLane<uint64_t> read64(const Operand& operand, bool is_signed = false);
  void write(const Operand& operand, const Lanes& values, uint64_t enabled);
  void write64(const Operand& operand, const PerLane<uint64_t>& values, uint64_t enabled);

  void read_lds(uint32_t address, void* destination, int bytes) {
    if (!shared.lds.read(address, destination, bytes, clock))
      note_unwritten("LDS address ", address);
  }
  void write_lds(uint32_t address, const void* source, int bytes) {
    shared.lds.write(address, source, bytes, clock);
  }

  // Compilers read unwritten registers freely, so this is no fault unless a store depends on it.
  void note_unwritten(const char* place, std::optional<uint64_t> index = std::nullopt);

  Surroundings& shared;
  const Chip& chip;
  const int lanes;
  const bool flushes_denormals;  // of fp32
  Clock clock;
  bool is_waiting = false;  // at a barrier
  bool has_ended = false;
  const Instruction* current = nullptr;

 private:
  void run_dual(const Instruction& first, const Instruction& second);

  Instruction indexed_;
  std::bitset<kScalarRegisters> scalars_written_;
  bool scc_written_ = false;
  uint32_t poison_ = 0;
};

}  // namespace sdpa_rocm::emulator
