// Instructions on pairs of values.
#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

// Word `word` of a pair. gfx1250 reads 32 bits of a scalar operand, and uses them for both.
Lanes word_of(Wave& wave, const Operand& pair, int word) {
  if (pair.kind == Operand::Kind::Vector) return wave.source(pair, word, wave.exec());
  Lanes values;
  if (word == 0 || !wave.chip.is_gfx9) {
    values.fill(wave.scalar(pair));
  } else {
    values.fill(pair.kind == Operand::Kind::Real ? 0 : wave.scalar64(pair) >> 32);
  }
  return values;
}

void write_pair(Wave& wave, const Operand& pair, const std::array<Lanes, 2>& values) {
  Operand single = pair;
  for (const Lanes& words : values) {
    wave.write(single, words, wave.exec());
    ++single.first;
  }
}

template <int kSources, typename Function>
void run_packed(Wave& wave, const Instruction& instruction) {
  const Modifiers& modifiers = instruction.modifiers;
  std::array<Lanes, 2> results;
  for (int half = 0; half < 2; ++half) {
    const u32 picks = half ? modifiers.op_sel_hi.value_or(7) : modifiers.op_sel;
    const u32 negated = half ? modifiers.neg_hi : modifiers.neg_lo;
    std::array<Lanes, kSources> sources;
    for (int i = 0; i < kSources; ++i) {
      sources[i] = word_of(wave, instruction[i + 1], picks >> i & 1);
      for (u32& word : sources[i]) word ^= (negated >> i & 1) << 31;
      flush_if_asked(wave, sources[i]);
    }
    for (int lane = 0; lane < wave.lanes; ++lane) {
      results[half][lane] = bits_of(Function{}(
          float_of(sources[0][lane]), float_of(sources[1][lane]), float_of(sources.back()[lane])));
    }
    flush_if_asked(wave, results[half]);
  }
  write_pair(wave, instruction[0], results);
}

template <int kSources, typename Function>
Opcode packed(Function) {
  return {run_packed<kSources, Function>, std::string("d012", 1 + kSources), kOpSel | kPacked};
}

// The same on the two halves of one register. An inline constant has only a low half.
template <typename T, typename Function>
void run_on_halves(Wave& wave, const Instruction& instruction) {
  const Modifiers& modifiers = instruction.modifiers;
  if (modifiers.neg_lo || modifiers.neg_hi) fail("negated 16-bit pairs are not emulated");
  Lanes results{};
  for (int half = 0; half < 2; ++half) {
    const u32 picks = half ? modifiers.op_sel_hi.value_or(3) : modifiers.op_sel;
    const Lanes a = wave.read(instruction[1], kFormat<T>),
                b = wave.read(instruction[2], kFormat<T>);
    for (int lane = 0; lane < wave.lanes; ++lane) {
      const T result = Function{}(from_word<T>(a[lane] >> 16 * (picks & 1)),
                                  from_word<T>(b[lane] >> 16 * (picks >> 1 & 1)));
      results[lane] |= to_word(result) << 16 * half;
    }
  }
  wave.write(instruction[0], results, wave.exec());
}

template <typename T, typename Function>
Opcode on_halves(Function) {
  return {run_on_halves<T, Function>, "d01", kOpSel | kPacked};
}

void move_pair(Wave& wave, const Instruction& instruction) {
  const u32 picks = instruction.modifiers.op_sel;
  write_pair(
      wave, instruction[0],
      {word_of(wave, instruction[1], picks & 1), word_of(wave, instruction[2], picks >> 1 & 1)});
}

}  // namespace

void add_packed(Table& table) {
  table.add("v_pk_add_f32", packed<2>([](float a, float b, float) { return a + b; }));
  table.add("v_pk_mul_f32", packed<2>([](float a, float b, float) { return a * b; }));
  table.add("v_pk_fma_f32", packed<3>([](float a, float b, float c) { return std::fma(a, b, c); }));
  table.add("v_pk_mul_f16", on_halves<Half>([](Half a, Half b) { return a * b; }));
  table.add("v_pk_add_u16", on_halves<u16>([](u16 a, u16 b) { return a + b; }));
  table.add("v_pk_sub_i16", on_halves<u16>([](u16 a, u16 b) { return a - b; }));
  table.add("v_pk_lshlrev_b16", on_halves<u16>([](u16 n, u16 a) { return a << (n & 15); }));
  table.add("v_pk_lshrrev_b16", on_halves<u16>([](u16 n, u16 a) { return a >> (n & 15); }));
  table.add("v_pk_ashrrev_i16", on_halves<i16>([](i16 n, i16 a) { return a >> (n & 15); }));
  table.add("v_pk_mov_b32", {move_pair, "d01", kOpSel});
}

}  // namespace sdpa_rocm::emulator
