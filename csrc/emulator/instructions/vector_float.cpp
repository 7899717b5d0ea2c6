// Vector floating-point arithmetic and conversions.
#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kSmallestNormal = std::numeric_limits<float>::min();

int exponent_of(float value) { return field(bits_of(value), 23, 8); }

// A division is v_div_scale on each operand, Newton steps ending in v_div_fmas, and v_div_fixup.
// This moves the operands by 2^64 where the steps would leave the normal range. The flag says
// that only one of them moved, so that the quotient must be moved back.
Flagged<float> scale_for_division(float value, float denominator, float numerator) {
  if (numerator == 0 || denominator == 0) return {kNan, false};
  const bool tiny_reciprocal = std::abs(1.0 / denominator) < kSmallestNormal;
  const bool tiny_quotient = std::abs(double{numerator} / denominator) < kSmallestNormal;
  const auto moved = [&](bool moves, int by) { return moves ? std::ldexp(value, by) : value; };
  if (exponent_of(numerator) - exponent_of(denominator) >= 96) {
    return {moved(value == denominator, 64), true};
  }
  if (exponent_of(denominator) == 0) return {moved(true, 64), false};
  if (tiny_reciprocal && tiny_quotient) return {moved(value == denominator, -64), true};
  if (tiny_reciprocal) return {moved(true, -64), false};
  if (tiny_quotient) return {moved(value == numerator, 64), true};
  return {moved(exponent_of(numerator) <= 23, 64), false};
}

float last_division_step(float a, float b, float quotient, Vcc was_moved) {
  if (!was_moved.is_set) return std::fma(a, b, quotient);
  return std::ldexp(std::fma(double{a}, double{b}, double{quotient}),
                    exponent_of(quotient) > 127 ? 64 : -64);
}

float fix_up_division(float quotient, float denominator, float numerator) {
  const auto is_ordinary = [](float value) { return std::isfinite(value) && value != 0; };
  if (!is_ordinary(numerator) || !is_ordinary(denominator)) return numerator / denominator;
  const bool underflows = exponent_of(numerator) - exponent_of(denominator) < -150;
  const float size = underflows ? 0 : std::isfinite(quotient) ? std::abs(quotient) : kInfinity;
  return std::signbit(numerator) == std::signbit(denominator) ? size : -size;
}

template <typename T>
u32 pair_of(T low, T high) {
  return low.x | u32{high.x} << 16;
}

Half toward_zero(float value) {
  Half rounded(value);
  if (std::abs(static_cast<float>(rounded)) > std::abs(value)) --rounded.x;
  return rounded;
}

// Each source is fp32, or the half that op_sel picks if op_sel_hi says so.
template <typename Narrow>
Lanes mixed_fma(Wave& wave, const Instruction& instruction) {
  const Modifiers& modifiers = instruction.modifiers;
  std::array<Lanes, 3> sources;
  for (int i = 0; i < 3; ++i) {
    Operand operand = instruction[i + 1];
    const bool is_narrow = modifiers.op_sel_hi.value_or(0) >> i & 1;
    if (is_narrow) {
      // A bf16 constant is the upper half of the fp32 one (llvm-project pull request 183487).
      if (std::is_same_v<Narrow, BFloat16> && operand.kind == Operand::Kind::Real) {
        operand.kind = Operand::Kind::Integer;
        operand.integer = bits_of(operand.real);
      }
      operand.bits = 16;
      operand.shift = 16 * (modifiers.op_sel >> i & 1);
    }
    sources[i] = wave.read(operand, is_narrow ? kFormat<Narrow> : Format::Word);
    for (int lane = 0; is_narrow && lane < wave.lanes; ++lane) {
      sources[i][lane] = bits_of(from_word<Narrow>(sources[i][lane]));
    }
    flush_if_asked(wave, sources[i]);
  }
  auto& [a, b, c] = sources;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    c[lane] = bits_of(std::fma(float_of(a[lane]), float_of(b[lane]), float_of(c[lane])));
  }
  flush_if_asked(wave, c);
  return c;
}

template <typename Narrow>
void mixed_fma_to_float(Wave& wave, const Instruction& instruction) {
  wave.write(instruction[0], mixed_fma<Narrow>(wave, instruction), wave.exec());
}

template <int kShift>
void mixed_fma_to_half(Wave& wave, const Instruction& instruction) {
  Lanes results = mixed_fma<Half>(wave, instruction);
  for (int lane = 0; lane < wave.lanes; ++lane) results[lane] = Half(float_of(results[lane])).x;
  Operand half = instruction[0];
  half.shift = kShift;
  half.bits = 16;
  half.keeps_rest = true;
  wave.write(half, results, wave.exec());
}

void add_arithmetic(Table& table) {
  table.add("v_add_f32", lanewise([](float a, float b) { return a + b; }));
  table.add("v_sub_f32", lanewise([](float a, float b) { return a - b; }));
  table.add("v_subrev_f32", lanewise([](float a, float b) { return b - a; }));
  table.add("v_mul_f32", lanewise([](float a, float b) { return a * b; }));
  table.add("v_mul_f16", lanewise([](Half a, Half b) -> Half { return a * b; }));
  table.add("v_fma_f32 v_fmaak_f32 v_fmamk_f32",
            lanewise([](float a, float b, float c) { return std::fma(a, b, c); }));
  table.add("v_fmac_f32",
            lanewise([](float a, float b, Old<float> c) { return std::fma(a, b, c.value); }));
  table.add("v_max_f32 v_max_num_f32", lanewise([](float a, float b) { return larger(a, b); }));
  table.add("v_min_f32 v_min_num_f32", lanewise([](float a, float b) { return -larger(-a, -b); }));
  table.add("v_max_f16", lanewise([](Half a, Half b) { return Half(larger(a, b)); }));
  table.add("v_max3_f16",
            lanewise([](Half a, Half b, Half c) { return Half(larger(larger(a, b), c)); }));
  table.add("v_max3_f32 v_max3_num_f32",
            lanewise([](float a, float b, float c) { return larger(larger(a, b), c); }));
  table.add("v_ldexp_f32", lanewise([](float a, i32 n) { return std::ldexp(a, n); }));

  // The transcendental unit flushes denormals in every mode.
  table.add("v_exp_f32", lanewise([](float a) { return flushed(std::exp2(a)); }));
  table.add("v_log_f32", lanewise([](float a) { return std::log2(flushed(a)); }));
  table.add("v_rcp_f32 v_rcp_iflag_f32", lanewise([](float a) { return flushed(1 / flushed(a)); }));

  table.add("v_div_scale_f32",
            lanewise([](float a, float b, float c) { return scale_for_division(a, b, c); }));
  table.add("v_div_fmas_f32", lanewise([](float a, float b, float c, Vcc was_moved) {
              return last_division_step(a, b, c, was_moved);
            }));
  table.add("v_div_fixup_f32",
            lanewise([](float a, float b, float c) { return fix_up_division(a, b, c); }));

  table.add("v_fma_mix_f32", {mixed_fma_to_float<Half>, "d012", kOpSel | kPacked});
  table.add("v_fma_mix_f32_bf16", {mixed_fma_to_float<BFloat16>, "d012", kOpSel | kPacked});
  table.add("v_fma_mixlo_f16", {mixed_fma_to_half<0>, "d012", kOpSel | kPacked});
  table.add("v_fma_mixhi_f16", {mixed_fma_to_half<16>, "d012", kOpSel | kPacked});
}

void add_conversions(Table& table) {
  table.add("v_cvt_f32_u32", lanewise([](u32 a) { return static_cast<float>(a); }));
  table.add("v_cvt_f32_ubyte0", lanewise([](u32 a) { return static_cast<float>(a & 0xff); }));
  table.add("v_cvt_f32_i32", lanewise([](i32 a) { return static_cast<float>(a); }));
  table.add("v_cvt_u32_f32", lanewise([](float a) { return to_uint32(a); }));
  table.add("v_cvt_f32_f16", lanewise([](Half a) -> float { return a; }));
  table.add("v_cvt_f32_bf16", lanewise([](BFloat16 a) -> float { return a; }));
  table.add("v_cvt_f16_f32", lanewise([](float a) { return Half(a); }));
  table.add("v_cvt_pk_f16_f32", lanewise([](float a, float b) { return pair_of<Half>(a, b); }));
  table.add("v_cvt_pkrtz_f16_f32",
            lanewise([](float a, float b) { return pair_of(toward_zero(a), toward_zero(b)); }));
  table.add("v_cvt_pk_bf16_f32",
            lanewise([](float a, float b) { return pair_of<BFloat16>(a, b); }));
  table.add("v_pack_b32_f16", lanewise([](Half a, Half b) { return pair_of(a, b); }));
}

}  // namespace

void add_vector_float(Table& table) {
  add_arithmetic(table);
  add_conversions(table);
}

}  // namespace sdpa_rocm::emulator
