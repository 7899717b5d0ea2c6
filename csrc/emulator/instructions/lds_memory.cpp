// Reads and writes of LDS.
#include "transfer.h"

namespace sdpa_rocm::emulator {
namespace {

void read_at(Wave& wave, const Instruction& instruction, const Lanes& addresses, u32 offset,
             int first_word) {
  const Width& width = instruction.opcode->width;
  const auto load = [&](int lane, u32* words) {
    wave.read_lds(addresses[lane] + offset, words, width.bytes);
  };
  load_lanes(wave, instruction[0], width, load, first_word);
}

void write_at(Wave& wave, const Instruction& instruction, const Operand& data, u32 offset) {
  const Width& width = instruction.opcode->width;
  const Lanes addresses = wave.read(instruction[0]);
  store_lanes(wave, data, width, [&](int lane, const u32* words) {
    wave.write_lds(addresses[lane] + offset, words, width.bytes);
  });
}

void read_one(Wave& wave, const Instruction& instruction) {
  read_at(wave, instruction, wave.read(instruction[1]), instruction.modifiers.offset, 0);
}

void write_one(Wave& wave, const Instruction& instruction) {
  write_at(wave, instruction, instruction[1], instruction.modifiers.offset);
}

// The two offsets count items, or runs of 64 of them.
template <int kStride>
void read_two(Wave& wave, const Instruction& instruction) {
  const int bytes = instruction.opcode->width.bytes;
  const Lanes addresses = wave.read(instruction[1]);
  for (int i = 0; i < 2; ++i) {
    read_at(wave, instruction, addresses, instruction.modifiers.offsets[i] * kStride * bytes,
            i * bytes / 4);
  }
}

template <int kStride>
void write_two(Wave& wave, const Instruction& instruction) {
  const int bytes = instruction.opcode->width.bytes;
  for (int i = 0; i < 2; ++i) {
    write_at(wave, instruction, instruction[1 + i],
             instruction.modifiers.offsets[i] * kStride * bytes);
  }
}

// Each lane reads kItems 16-bit items. Lane l then takes item l % kItems of kItems lanes in turn.
template <int kItems>
void read_transposed(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != wave.all_lanes()) fail("some lanes are inactive");
  const Lanes addresses = wave.read(instruction[1]);
  PerLane<std::array<u16, kItems>> rows;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    wave.read_lds(addresses[lane] + instruction.modifiers.offset, rows[lane].data(), 2 * kItems);
  }
  load_lanes(wave, instruction[0], {2 * kItems}, [&](int lane, u32* words) {
    for (int item = 0; item < kItems; ++item) {
      const int from = kItems == 4 ? (lane & 48) + lane / 4 % 4 + 4 * item : (lane & ~7) + item;
      words[item / 2] |= u32{rows[from][lane % kItems]} << item % 2 * 16;
    }
  });
}

// Each lane reads 8 bytes. Lane l then takes byte l % 8 of eight lanes of its group of 16.
void read_transposed_bytes(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != wave.all_lanes()) fail("some lanes are inactive");
  const Lanes addresses = wave.read(instruction[1]);
  PerLane<std::array<uint8_t, 8>> rows;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    wave.read_lds(addresses[lane] + instruction.modifiers.offset, rows[lane].data(), 8);
  }
  load_lanes(wave, instruction[0], {8}, [&](int lane, u32* words) {
    for (int item = 0; item < 8; ++item) {
      const int from = wave.lanes == 64 ? (lane & 48) + lane / 8 % 2 + 2 * item
                                        : (lane & 16) + (lane & 8) / 2 + item % 4 + item / 4 * 8;
      words[item / 4] |= u32{rows[from][lane % 8]} << item % 4 * 8;
    }
  });
}

void add_pairs(Table& table, const std::string& type, Width width) {
  table.add("ds_read2_" + type + " ds_load_2addr_" + type, {read_two<1>, "d0", kTwoOffsets, width});
  table.add("ds_read2st64_" + type + " ds_load_2addr_stride64_" + type,
            {read_two<64>, "d0", kTwoOffsets, width});
  table.add("ds_write2_" + type + " ds_store_2addr_" + type,
            {write_two<1>, "012", kTwoOffsets, width});
  table.add("ds_write2st64_" + type + " ds_store_2addr_stride64_" + type,
            {write_two<64>, "012", kTwoOffsets, width});
}

}  // namespace

void add_lds_memory(Table& table) {
  for (const NamedWidth& load : kLoads) {
    table.add(join("ds_read_", load.lds, " ds_load_", load.lds),
              {read_one, "d0", kOffset, load.width});
  }
  for (const NamedWidth& store : kStores) {
    table.add(join("ds_write_", store.lds, " ds_store_", store.lds),
              {write_one, "01", kOffset, store.width});
  }
  add_pairs(table, "b32", {4});
  add_pairs(table, "b64", {8});
  table.add("ds_read_b64_tr_b16", {read_transposed<4>, "d0", kOffset});
  table.add("ds_read_b64_tr_b8 ds_load_tr8_b64", {read_transposed_bytes, "d0", kOffset});
  table.add("ds_load_tr16_b128", {read_transposed<8>, "d0", kOffset});
}

}  // namespace sdpa_rocm::emulator
