#include "table.h"

namespace sdpa_rocm::emulator {

void Table::add(const std::string& names, const Opcode& opcode) {
  std::istringstream list(names);
  for (std::string name; list >> name;) forms[name].push_back(opcode);
}

std::span<const Opcode> forms_of(const std::string& name) {
  // Never destroyed: other threads may still run kernels while the process exits.
  static const Table& table = *[] {
    auto* all = new Table;
    for (const auto add : {add_buffer_memory, add_comparisons, add_control, add_cross_lane,
                           add_flat_memory, add_fp8, add_lds_memory, add_matrix, add_packed,
                           add_scalar, add_tensor_memory, add_vector_float, add_vector_integer}) {
      add(*all);
    }
    return all;
  }();
  const auto found = table.forms.find(name);
  return found == table.forms.end() ? std::span<const Opcode>() : found->second;
}

}  // namespace sdpa_rocm::emulator
