// gfx1250's tensor data mover, which copies a 2-D tile between global memory and LDS.
#include "transfer.h"

namespace sdpa_rocm::emulator {
namespace {

// A descriptor's fields cross the boundaries of its registers.
class Group {
 public:
  Group(Wave& wave, const Operand& operand) {
    for (int i = 0; i < operand.count; ++i) words_.at(i) = wave.scalar_at(operand.first + i);
  }

  u64 bits(int first, int count) const {
    u64 value = 0;
    for (int i = 0; i < count; ++i)
      value |= field(words_[(first + i) / 32], (first + i) % 32, 1) << i;
    return value;
  }

 private:
  std::array<u32, 8> words_{};
};

// Calls `move(global address, LDS address, bytes, is inside the tensor)` on pieces of the tile.
template <typename Move>
void for_each_piece(Wave& wave, const Instruction& instruction, bool is_load, Move move) {
  const Group places(wave, instruction[0]);
  const Group shape(wave, instruction[1]);
  if (places.bits(0, 2) == 0) return;
  const std::pair<bool, const char*> features[] = {
      {places.bits(126, 2) != 2, "a type other than 2"},
      {places.bits(0, 2) != 1 || places.bits(30, 2), "gathering"},
      {shape.bits(0, 16), "multicast"},
      {shape.bits(18, 2), "a barrier or iteration"},
      {shape.bits(144, 16), "a third dimension"},
      {!is_load && shape.bits(20, 1), "padding in a store"},
  };
  for (const auto& [is_used, what] : features) {
    if (is_used) fail("the tensor descriptor has ", what, ", which is not emulated");
  }

  const u64 item_bytes = 1 << shape.bits(16, 2);
  const u64 pad_interval = 8 << shape.bits(22, 3);
  const u64 pad_bytes = shape.bits(20, 1) ? 4 * (shape.bits(25, 7) + 1) : 0;
  const u64 tensor_row_bytes = shape.bits(48, 32) * item_bytes;
  const u64 tensor_rows = shape.bits(80, 32);
  const u64 row_bytes = shape.bits(112, 16) * item_bytes;
  const u64 rows = shape.bits(128, 16);
  const u64 row_stride = shape.bits(160, 48) * item_bytes;
  const u64 global = places.bits(64, 57);
  const u64 lds = places.bits(32, 32);
  if (rows == 0 && row_bytes > 0) fail("a one-dimensional tile is not emulated");

  for (u64 row = 0; row < rows; ++row) {
    for (u64 column = 0, bytes; column < row_bytes; column += bytes) {
      const u64 dense = row * row_bytes + column;
      const bool is_inside = row < tensor_rows && column < tensor_row_bytes;
      bytes = std::min<u64>(kWidestAccess, row_bytes - column);
      if (is_inside) bytes = std::min(bytes, tensor_row_bytes - column);
      if (pad_bytes) bytes = std::min(bytes, pad_interval - dense % pad_interval);
      move(global + row * row_stride + column, lds + dense + dense / pad_interval * pad_bytes,
           bytes, is_inside);
    }
  }
}

void load_tile(Wave& wave, const Instruction& instruction) {
  for_each_piece(wave, instruction, true, [&](u64 global, u32 lds, int bytes, bool is_inside) {
    Words words{};
    if (is_inside) wave.shared.global.read(global, words.data(), bytes);
    wave.write_lds(lds, words.data(), bytes);
  });
}

void store_tile(Wave& wave, const Instruction& instruction) {
  for_each_piece(wave, instruction, false, [&](u64 global, u32 lds, int bytes, bool is_inside) {
    if (!is_inside) return;
    Words words;
    wave.read_lds(lds, words.data(), bytes);
    wave.shared.global.write(global, words.data(), bytes, instruction);
  });
}

}  // namespace

void add_tensor_memory(Table& table) {
  table.add("tensor_load_to_lds", {load_tile, "01", kCacheHints});
  table.add("tensor_store_from_lds", {store_tile, "01", kCacheHints});
}

}  // namespace sdpa_rocm::emulator
