// Widening of e4m3 numbers. On gfx942 they are FNUZ, and on later chips OCP.
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e4m3fnuz.h>

#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

float widened(const Wave& wave, uint8_t bits) {
  if (wave.chip.name != "gfx942") return std::bit_cast<c10::Float8_e4m3fn>(bits);
  // c10 would give a signalling NaN.
  return bits == 0x80 ? NAN : float{std::bit_cast<c10::Float8_e4m3fnuz>(bits)};
}

// The destination's size says how many numbers there are. op_sel picks the upper half of a word.
template <typename Wide>
void widen(Wave& wave, const Instruction& instruction) {
  const Operand &destination = instruction[0], &source = instruction[1];
  const PerLane<u64> packed = source.count == 2 ? wave.read64(source) : [&] {
    PerLane<u64> values;
    std::ranges::copy(wave.read(source), values.begin());
    return values;
  }();
  constexpr int kPerWord = 4 / sizeof(Wide);
  const int first = instruction.modifiers.op_sel & 1 ? 2 : 0;
  for (int word = 0; word < destination.count; ++word) {
    Lanes& results = wave.destination(destination, word, wave.exec());
    for_each_lane(wave.exec(), [&](int lane) {
      results[lane] = 0;
      for (int item = 0; item < kPerWord; ++item) {
        const float value = widened(wave, packed[lane] >> 8 * (first + word * kPerWord + item));
        results[lane] |= to_word(Wide(value)) << 16 * item;
      }
    });
  }
}

// kOne is how the instruction spells a scale of 1.
template <typename Wide, u32 kOne>
void widen_with_scale(Wave& wave, const Instruction& instruction) {
  if (instruction[2].kind == Operand::Kind::Vector || wave.scalar(instruction[2]) != kOne) {
    fail("only a scale of 1 is emulated");
  }
  widen<Wide>(wave, instruction);
}

template <typename Wide>
void add_scaled(Table& table, const std::string& type) {
  table.add("v_cvt_scalef32_pk_" + type + "_fp8",
            {widen_with_scale<Wide, 0x3f800000>, "d01", kOpSel});
  table.add("v_cvt_scale_pk8_" + type + "_fp8", {widen_with_scale<Wide, 0x7f>, "d01"});
}

}  // namespace

void add_fp8(Table& table) {
  table.add("v_cvt_pk_f32_fp8", {widen<float>, "d0", kSdwa | kOpSel});
  add_scaled<float>(table, "f32");
  add_scaled<Half>(table, "f16");
  add_scaled<BFloat16>(table, "bf16");
}

}  // namespace sdpa_rocm::emulator
