// Every instruction that the emulator knows. Each family fills in its part, in a file of its own.
#pragma once

#include <map>
#include <span>

#include "../instruction.h"

namespace sdpa_rocm::emulator {

class Table {
 public:
  // `names` are separated by spaces: gfx1250 renamed many of gfx942's instructions.
  void add(const std::string& names, const Opcode& opcode);

  std::map<std::string, std::vector<Opcode>> forms;  // told apart by their count of operands
};

std::span<const Opcode> forms_of(const std::string& name);

// The vector register banks after this instruction, if it sets them.
std::optional<uint8_t> banks_set_by(const Instruction& instruction);

void add_buffer_memory(Table& table);
void add_comparisons(Table& table);
void add_control(Table& table);
void add_cross_lane(Table& table);
void add_flat_memory(Table& table);
void add_fp8(Table& table);
void add_lds_memory(Table& table);
void add_matrix(Table& table);
void add_packed(Table& table);
void add_scalar(Table& table);
void add_tensor_memory(Table& table);
void add_vector_float(Table& table);
void add_vector_integer(Table& table);

}  // namespace sdpa_rocm::emulator
