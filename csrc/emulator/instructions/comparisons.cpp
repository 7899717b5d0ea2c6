// Vector comparisons, which give a bit per lane.
#include <functional>

#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

template <typename T, typename Predicate>
void add_predicate(Table& table, const std::string& name) {
  table.add("v_cmp_" + name, lanewise([](T a, T b) -> bool { return Predicate{}(a, b); }));
  if constexpr (sizeof(T) == 4) {
    table.add("v_cmpx_" + name, lanewise([](T a, T b) { return StaysActive{Predicate{}(a, b)}; }));
  }
}

template <typename Predicate>
void add_negated(Table& table, const std::string& name) {
  table.add("v_cmp_n" + name + "_f32",
            lanewise([](float a, float b) { return !Predicate{}(a, b); }));
  table.add("v_cmpx_n" + name + "_f32",
            lanewise([](float a, float b) { return StaysActive{!Predicate{}(a, b)}; }));
}

// The bits are for two kinds of NaN, then for the kinds of number from -inf up to inf.
bool is_in_class(float value, u32 classes) {
  const bool is_quiet = field(std::bit_cast<u32>(value), 22, 1);
  const int size = std::isinf(value) ? 3 : std::isnormal(value) ? 2 : value != 0;
  return field(classes,
               std::isnan(value)     ? is_quiet
               : std::signbit(value) ? 5 - size
                                     : 6 + size,
               1);
}

template <typename T>
void add_type(Table& table, const std::string& type) {
  add_predicate<T, std::equal_to<T>>(table, "eq_" + type);
  add_predicate<T, std::not_equal_to<T>>(table, (std::is_integral_v<T> ? "ne_" : "neq_") + type);
  add_predicate<T, std::less<T>>(table, "lt_" + type);
  add_predicate<T, std::less_equal<T>>(table, "le_" + type);
  add_predicate<T, std::greater<T>>(table, "gt_" + type);
  add_predicate<T, std::greater_equal<T>>(table, "ge_" + type);
}

}  // namespace

void add_comparisons(Table& table) {
  add_type<u16>(table, "u16");
  add_type<i16>(table, "i16");
  add_type<u32>(table, "u32");
  add_type<i32>(table, "i32");
  add_type<u64>(table, "u64");
  add_type<i64>(table, "i64");
  add_type<Half>(table, "f16");
  add_type<float>(table, "f32");
  table.add("v_cmp_lg_f32", lanewise([](float a, float b) { return a < b || a > b; }));
  // These hold for a NaN too.
  add_negated<std::less<float>>(table, "lt");
  add_negated<std::less_equal<float>>(table, "le");
  add_negated<std::greater<float>>(table, "gt");
  add_negated<std::greater_equal<float>>(table, "ge");
  table.add("v_cmp_class_f32", lanewise([](float a, u32 b) { return is_in_class(a, b); }));
  table.add("v_cmp_u_f32", lanewise([](float a, float b) { return std::isunordered(a, b); }));
  table.add("v_cmp_o_f16",
            lanewise([](Half a, Half b) { return !std::isunordered(float{a}, float{b}); }));
  table.add("v_cmp_o_f32", lanewise([](float a, float b) { return !std::isunordered(a, b); }));
}

}  // namespace sdpa_rocm::emulator
