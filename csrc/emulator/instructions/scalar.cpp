// Scalar arithmetic and comparisons.
#include <utility>

#include "signature.h"

namespace sdpa_rocm::emulator {
namespace {

template <typename T>
T fetch(Wave& wave, const Instruction& instruction, size_t index) {
  if constexpr (std::is_same_v<T, Scc>) {
    return {{}, wave.scc()};
  } else if constexpr (std::is_base_of_v<Implicit, T>) {
    return {{}, fetch<decltype(T::value)>(wave, instruction, 0)};
  } else if constexpr (sizeof(T) == 8) {
    return wave.scalar64(instruction[index], std::is_signed_v<T>);
  } else {
    const u32 word = wave.scalar(instruction[index], kFormat<T>);
    return from_word<T>(std::is_same_v<T, float> && wave.flushes_denormals ? flushed(word) : word);
  }
}

template <typename T>
void commit(Wave& wave, const Instruction& instruction, T result) {
  if constexpr (std::is_same_v<T, bool>) {
    wave.set_scc(result);
  } else if constexpr (kIsFlagged<T>) {
    commit(wave, instruction, result.value);
    wave.set_scc(result.flag);
  } else if constexpr (std::is_same_v<T, float>) {
    wave.set_scalar(instruction[0], bits_of(wave.flushes_denormals ? flushed(result) : result));
  } else {
    wave.set_scalar(instruction[0], result);
  }
}

template <typename Function, typename Result, typename... Parameters>
Opcode scalar_opcode(Result (Function::*)(Parameters...) const) {
  static constexpr int kDestinations = !std::is_same_v<Result, bool>;
  const Handler run = [](Wave& wave, const Instruction& instruction) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      commit(wave, instruction,
             Function{}(fetch<Parameters>(wave, instruction, kDestinations + kIndex)...));
    }(std::index_sequence_for<Parameters...>());
  };
  return {run, roles_of<Parameters...>(kDestinations)};
}

template <typename Function>
Opcode scalar(Function) {
  return scalar_opcode(&Function::operator());
}

template <typename T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}

Flagged<i32> with_overflow(i64 wide) {
  return {static_cast<i32>(wide), wide != static_cast<i32>(wide)};
}

template <typename Signed>
auto extract_signed(Signed value, u32 where) {
  constexpr int kBits = 8 * sizeof(Signed);
  const int width = std::min<int>(field(where, 16, 7), kBits), spare = kBits - width;
  const Signed bits = width == 0 ? 0 : value >> (where % kBits) << spare >> spare;
  return nonzero<std::make_unsigned_t<Signed>>(bits);
}

template <typename T, typename Combine>
void save_exec(Wave& wave, const Instruction& instruction) {
  const u64 before = wave.exec();
  wave.set_exec(Combine{}(fetch<T>(wave, instruction, 1), static_cast<T>(before)));
  wave.set_scalar(instruction[0], before);
  wave.set_scc(wave.exec() != 0);
}

template <typename T>
void add_bitwise(Table& table, const std::string& size) {
  constexpr u32 kShiftMask = 8 * sizeof(T) - 1;
  table.add("s_mov_b" + size, scalar([](T a) { return a; }));
  table.add("s_cselect_b" + size, scalar([](T a, T b, Scc scc) { return scc.is_set ? a : b; }));
  table.add("s_not_b" + size, scalar([](T a) { return nonzero<T>(~a); }));
  table.add("s_and_b" + size, scalar([](T a, T b) { return nonzero<T>(a & b); }));
  table.add("s_or_b" + size, scalar([](T a, T b) { return nonzero<T>(a | b); }));
  table.add("s_xor_b" + size, scalar([](T a, T b) { return nonzero<T>(a ^ b); }));
  table.add("s_andn2_b" + size + " s_and_not1_b" + size,
            scalar([](T a, T b) { return nonzero<T>(a & ~b); }));
  table.add("s_orn2_b" + size + " s_or_not1_b" + size,
            scalar([](T a, T b) { return nonzero<T>(a | ~b); }));
  table.add("s_xnor_b" + size, scalar([](T a, T b) { return nonzero<T>(~(a ^ b)); }));
  table.add("s_bcnt1_i32_b" + size, scalar([](T a) { return nonzero<u32>(std::popcount(a)); }));
  table.add("s_ff1_i32_b" + size + " s_ctz_i32_b" + size,
            scalar([](T a) -> i32 { return a ? std::countr_zero(a) : -1; }));
  table.add("s_flbit_i32_b" + size,
            scalar([](T a) -> i32 { return a ? std::countl_zero(a) : -1; }));
  table.add("s_bitcmp0_b" + size,
            scalar([](T a, u32 n) { return field(a, n & kShiftMask, 1) == 0; }));
  table.add("s_bitcmp1_b" + size,
            scalar([](T a, u32 n) { return field(a, n & kShiftMask, 1) == 1; }));
  table.add("s_lshl_b" + size,
            scalar([](T a, u32 n) { return nonzero<T>(a << (n & kShiftMask)); }));
  table.add("s_lshr_b" + size,
            scalar([](T a, u32 n) { return nonzero<T>(a >> (n & kShiftMask)); }));
  table.add("s_ashr_i" + size, scalar([](std::make_signed_t<T> a, u32 n) {
              return nonzero<T>(a >> (n & kShiftMask));
            }));
  table.add("s_and_saveexec_b" + size, {save_exec<T, std::bit_and<T>>, "d0"});
  table.add("s_or_saveexec_b" + size, {save_exec<T, std::bit_or<T>>, "d0"});
  using AndNot = decltype([](T source, T exec) { return source & ~exec; });
  table.add("s_andn2_saveexec_b" + size + " s_and_not1_saveexec_b" + size,
            {save_exec<T, AndNot>, "d0"});
}

// `Second` is narrower where the instruction holds a 16-bit constant.
template <typename T, typename Second>
void add_integer_comparisons(Table& table, const std::string& stem, const std::string& type) {
  table.add(stem + "eq_" + type, scalar([](T a, Second b) { return a == b; }));
  table.add(stem + "lg_" + type, scalar([](T a, Second b) { return a != b; }));
  table.add(stem + "lt_" + type, scalar([](T a, Second b) { return a < b; }));
  table.add(stem + "le_" + type, scalar([](T a, Second b) { return a <= b; }));
  table.add(stem + "gt_" + type, scalar([](T a, Second b) { return a > b; }));
  table.add(stem + "ge_" + type, scalar([](T a, Second b) { return a >= b; }));
}

template <int kShift>
Opcode shift_and_add() {
  return scalar([](u32 a, u32 b) { return with_carry((u64{a} << kShift) + b); });
}

void add_integers(Table& table) {
  table.add("s_add_u32 s_add_co_u32", scalar([](u32 a, u32 b) { return with_carry(u64{a} + b); }));
  table.add("s_sub_u32 s_sub_co_u32", scalar([](u32 a, u32 b) { return with_carry(u64{a} - b); }));
  table.add("s_add_i32 s_add_co_i32",
            scalar([](i32 a, i32 b) { return with_overflow(i64{a} + b); }));
  table.add("s_sub_i32 s_sub_co_i32",
            scalar([](i32 a, i32 b) { return with_overflow(i64{a} - b); }));
  table.add("s_addc_u32 s_add_co_ci_u32",
            scalar([](u32 a, u32 b, Scc carry) { return with_carry(u64{a} + b + carry.is_set); }));
  table.add("s_subb_u32 s_sub_co_ci_u32", scalar([](u32 a, u32 b, Scc borrow) {
              return with_carry(u64{a} - b - borrow.is_set);
            }));
  table.add("s_add_nc_u64", scalar([](u64 a, u64 b) { return a + b; }));
  table.add("s_sub_nc_u64", scalar([](u64 a, u64 b) { return a - b; }));
  table.add("s_lshl1_add_u32", shift_and_add<1>());
  table.add("s_lshl2_add_u32", shift_and_add<2>());
  table.add("s_lshl3_add_u32", shift_and_add<3>());
  table.add("s_lshl4_add_u32", shift_and_add<4>());
  table.add("s_mul_i32", scalar([](u32 a, u32 b) { return a * b; }));
  table.add("s_mul_u64", scalar([](u64 a, u64 b) { return a * b; }));
  table.add("s_mul_hi_u32", scalar([](u32 a, u32 b) { return u64{a} * b >> 32; }));
  table.add("s_mul_hi_i32", scalar([](i32 a, i32 b) { return i64{a} * b >> 32; }));
  table.add("s_abs_i32", scalar([](i32 a) { return nonzero<u32>(std::abs(i64{a})); }));
  table.add("s_min_i32", scalar([](i32 a, i32 b) { return Flagged{std::min(a, b), a < b}; }));
  table.add("s_min_u32", scalar([](u32 a, u32 b) { return Flagged{std::min(a, b), a < b}; }));
  table.add("s_max_i32", scalar([](i32 a, i32 b) { return Flagged{std::max(a, b), a >= b}; }));
  table.add("s_max_u32", scalar([](u32 a, u32 b) { return Flagged{std::max(a, b), a >= b}; }));

  table.add("s_movk_i32", scalar([](i16 k) { return i32{k}; }));
  table.add("s_addk_i32 s_addk_co_i32",
            scalar([](i16 k, Old<i32> old) { return with_overflow(i64{old.value} + k); }));
  table.add("s_mulk_i32", scalar([](i16 k, Old<i32> old) { return i64{old.value} * k; }));

  table.add("s_bfe_u32", scalar([](u32 a, u32 where) {
              return nonzero<u32>(field(a, where & 31, field(where, 16, 7)));
            }));
  table.add("s_pack_ll_b32_b16", scalar([](u32 a, u32 b) { return b << 16 | field(a, 0, 16); }));
  table.add("s_brev_b32", scalar([](u32 a) { return reversed_bits(a); }));
  table.add("s_bfe_i32", scalar([](i32 a, u32 where) { return extract_signed(a, where); }));
  table.add("s_bfe_i64", scalar([](i64 a, u32 where) { return extract_signed(a, where); }));
  table.add("s_bitset0_b32",
            scalar([](u32 n, Old<u32> old) { return old.value & ~(1u << (n & 31)); }));
  table.add("s_bitset1_b32",
            scalar([](u32 n, Old<u32> old) { return old.value | 1u << (n & 31); }));
  table.add("s_flbit_i32 s_cls_i32", scalar([](i32 a) { return sign_bits(a); }));
}

void add_floats(Table& table) {
  table.add("s_add_f32", scalar([](float a, float b) { return a + b; }));
  table.add("s_sub_f32", scalar([](float a, float b) { return a - b; }));
  table.add("s_mul_f32", scalar([](float a, float b) { return a * b; }));
  table.add("s_max_num_f32", scalar([](float a, float b) { return larger(a, b); }));
  table.add("s_min_num_f32", scalar([](float a, float b) { return -larger(-a, -b); }));
  table.add("s_fmaak_f32", scalar([](float a, float b, float k) { return std::fma(a, b, k); }));
  table.add("s_fmac_f32",
            scalar([](float a, float b, Old<float> old) { return std::fma(a, b, old.value); }));
  table.add("s_cvt_f32_u32", scalar([](u32 a) { return static_cast<float>(a); }));
  table.add("s_cvt_f32_i32", scalar([](i32 a) { return static_cast<float>(a); }));
  table.add("s_cvt_f32_f16", scalar([](u32 a) -> float { return from_word<Half>(a); }));
  table.add("s_cvt_u32_f32", scalar([](float a) { return to_uint32(a); }));
  table.add("s_cmp_lt_f32", scalar([](float a, float b) { return a < b; }));
  table.add("s_cmp_gt_f32", scalar([](float a, float b) { return a > b; }));
  table.add("s_cmp_le_f32", scalar([](float a, float b) { return a <= b; }));
  table.add("s_cmp_ge_f32", scalar([](float a, float b) { return a >= b; }));
  table.add("s_cmp_nle_f32", scalar([](float a, float b) { return !(a <= b); }));
  table.add("s_cmp_nge_f32", scalar([](float a, float b) { return !(a >= b); }));
  table.add("s_cmp_eq_f32", scalar([](float a, float b) { return a == b; }));
  table.add("s_cmp_ngt_f32", scalar([](float a, float b) { return !(a > b); }));
  table.add("s_cmp_nlt_f32", scalar([](float a, float b) { return !(a < b); }));
  table.add("s_cmp_neq_f32", scalar([](float a, float b) { return a != b; }));
  table.add("s_cmp_o_f32", scalar([](float a, float b) { return !std::isunordered(a, b); }));
  table.add("s_cmp_u_f32", scalar([](float a, float b) { return std::isunordered(a, b); }));
  table.add("s_cmp_lg_f32", scalar([](float a, float b) { return a < b || a > b; }));
  table.add("s_cmp_nlg_f32", scalar([](float a, float b) { return !(a < b || a > b); }));
  // The vector unit runs these on scalar registers.
  table.add("v_s_rcp_f32", scalar([](float a) { return flushed(1 / flushed(a)); }));
  table.add("v_s_exp_f32", scalar([](float a) { return flushed(std::exp2(a)); }));
  table.add("v_s_log_f32", scalar([](float a) { return std::log2(flushed(a)); }));
}

}  // namespace

void add_scalar(Table& table) {
  add_bitwise<u32>(table, "32");
  add_bitwise<u64>(table, "64");
  add_integer_comparisons<u32, u32>(table, "s_cmp_", "u32");
  add_integer_comparisons<i32, i32>(table, "s_cmp_", "i32");
  add_integer_comparisons<u32, u16>(table, "s_cmpk_", "u32");
  add_integer_comparisons<i32, i16>(table, "s_cmpk_", "i32");
  table.add("s_cmp_eq_u64", scalar([](u64 a, u64 b) { return a == b; }));
  table.add("s_cmp_lg_u64", scalar([](u64 a, u64 b) { return a != b; }));
  add_integers(table);
  add_floats(table);
}

}  // namespace sdpa_rocm::emulator
