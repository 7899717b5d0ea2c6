#include "selector.h"

namespace sdpa_rocm {
namespace {

constexpr Backend kForceable[] = {Backend::Asm, Backend::Generated, Backend::Reference};
constexpr int64_t kLargestHeadDim = 576;
// Keeps the kernels' 32-bit indices, and the grid of one head, in range.
constexpr int64_t kLargestExtent = 1 << 28;

std::optional<std::string> generated_refusal(const Problem& problem) {
  if (auto reason = architecture_refusal(*problem.gpu)) return reason;
  if (std::max(problem.head_dim, problem.value_dim) > kLargestHeadDim) {
    return c10::str("the head dimensions of query and value must be at most ", kLargestHeadDim,
                    " on a GPU, got ", problem.head_dim, " and ", problem.value_dim);
  }
  if (std::max({problem.heads, problem.queries.size, problem.keys.size}) > kLargestExtent) {
    return c10::str("Hq, Sq and Sk must be at most ", kLargestExtent, " on a GPU, got ",
                    problem.heads, ", ", problem.queries.size, " and ", problem.keys.size);
  }
  if (problem.keys.paging && problem.key_heads > 0) {
    const int64_t rows = problem.heads / problem.key_heads * problem.queries.size;
    if (std::max(rows, problem.key.size(0)) > kLargestExtent) {
      return c10::str("the pages, and Sq * Hq / Hk, must be at most ", kLargestExtent,
                      " on a GPU, got ", problem.key.size(0), " and ", rows);
    }
  }
  return std::nullopt;
}

// For the ASM backend, choose_aiter() has the last word.
std::optional<std::string> refusal(Backend backend, const Problem& problem) {
  if (backend == Backend::Reference || backend == Backend::Cpu) return std::nullopt;
  if (!problem.gpu) return "the tensors are on the CPU";
  if (backend == Backend::Asm) {
    if (problem.gpu->vendor != Vendor::Amd) return "AITER's kernels need an AMD GPU";
    return architecture_refusal(*problem.gpu);
  }
  return generated_refusal(problem);
}

Outcome choose_aiter(const Problem& problem, const Pass& pass, const Inventory& inventory) {
  Outcome outcome =
      (pass.is_backward ? choose_aiter_backward : choose_aiter_forward)(problem, pass, inventory);
  if (std::holds_alternative<Refusal>(outcome) || pass.forced == Backend::Asm) return outcome;
  const auto reason = why_ours_is_faster(*problem.gpu, work_of(problem, pass.is_backward),
                                         *inventory.timings(*problem.gpu));
  // Last, since asking for a tuned kernel may compile it.
  if (reason && tuned_kind_for(problem, pass, inventory)) return *reason;
  return outcome;
}

}  // namespace

std::string_view name_of(Backend backend) {
  constexpr std::string_view kNames[] = {"asm", "generated", "reference", "cpu"};
  return kNames[static_cast<int>(backend)];
}

std::string_view name_of(Tier tier) {
  constexpr std::string_view kNames[] = {"asm", "tuned", "portable", "reference", "cpu"};
  return kNames[static_cast<int>(tier)];
}

Backend parse_backend(std::string_view name, std::string_view origin) {
  for (const Backend backend : kForceable) {
    if (name == name_of(backend)) return backend;
  }
  TORCH_CHECK_VALUE(false, "sdpa_rocm: ", origin,
                    " must be 'asm', 'generated' or 'reference', got '", name, "'");
}

Choice choose(const Problem& problem, const Pass& pass, const Inventory& inventory) {
  const bool yields = pass.is_backward && problem.gpu && pass.forced == Backend::Asm;
  const std::optional<Backend> forced = yields ? std::nullopt : pass.forced;
  const Backend backend = forced.value_or(problem.gpu ? Backend::Generated : Backend::Cpu);
  auto reason = refusal(backend, problem);
  const bool is_amd = problem.gpu && problem.gpu->vendor == Vendor::Amd;
  if (!reason && is_amd && (!forced || backend == Backend::Asm)) {
    Outcome outcome = choose_aiter(problem, pass, inventory);
    if (auto* choice = std::get_if<Choice>(&outcome)) return std::move(*choice);
    if (forced) reason = std::get<Refusal>(outcome);
  }
  TORCH_CHECK(!reason || !forced, "sdpa_rocm: backend '", name_of(backend),
              "' was forced but cannot serve this call: ", *reason);
  TORCH_CHECK(!reason, "sdpa_rocm: ", *reason);
  if (backend == Backend::Generated) return choose_generated(problem, pass, inventory);
  return {backend == Backend::Cpu ? Tier::Cpu : Tier::Reference};
}

Choice choose_write(const CacheWrite& write, std::optional<Backend> forced) {
  if (forced == Backend::Reference) return {Tier::Reference};
  if (!write.gpu) {
    TORCH_CHECK(!forced, "sdpa_rocm: backend '", name_of(*forced),
                "' was forced but cannot serve this call: the tensors are on the CPU");
    return {Tier::Cpu};
  }
  const auto reason = architecture_refusal(*write.gpu);
  TORCH_CHECK(!reason, "sdpa_rocm: ", *reason);
  const at::Tensor &rows = write.key.rows, &cache = write.key.cache;
  const int64_t value_dim = write.value.rows.defined() ? write.value.rows.size(2) : 0;
  TORCH_CHECK(rows.size(2) > 0 && std::max(rows.size(2), value_dim) <= kLargestHeadDim,
              "sdpa_rocm: the head dimension of key must be from 1 to ", kLargestHeadDim,
              " on a GPU, and that of value at most that, got ", rows.size(2), " and ", value_dim);
  TORCH_CHECK(
      std::max({rows.size(0) * rows.size(1), cache.size(0), cache.size(2)}) <= kLargestExtent &&
          write.slot_count() <= INT32_MAX,
      "sdpa_rocm: T * Hk, the pages and the page size must be at most ", kLargestExtent,
      " on a GPU, and the slots fewer than 2^31, got key ", rows.sizes(), " and key_cache ",
      cache.sizes());
  KernelSpec spec{&kind_named("write_cache"), rows.size(2), value_dim,
                  short_name(rows.scalar_type())};
  spec.pages = short_name(cache.scalar_type());
  return {Tier::Portable, {spec}};
}

std::vector<Choice> every_choice(const Problem& problem, const Pass& pass) {
  // Each answer is taken out of the inventory, until one needs nothing that could be missing.
  std::vector<Choice> choices;
  const auto why_missing = [&](const Gpu&, const KernelSpec& spec) {
    const auto has_it = [&](const Choice& choice) { return contains(choice.kernels, spec); };
    return std::ranges::any_of(choices, has_it) ? std::optional(Refusal()) : std::nullopt;
  };
  const auto file = [&](const AsmKernel& kernel) {
    const bool is_taken = std::ranges::count(choices, Tier::Asm, &Choice::tier) > 0;
    return std::make_shared<const AsmFile>(
        AsmFile{kernel, is_taken ? std::optional(Refusal()) : std::nullopt});
  };
  const auto none = [](const Gpu&) { return std::make_shared<const Timings>(); };
  for (;;) {
    const Choice& last = choices.emplace_back(choose(problem, pass, {why_missing, file, none}));
    const bool is_tuned = std::ranges::any_of(
        last.kernels, [](const KernelSpec& spec) { return spec.kind->tuned.has_value(); });
    if (!is_tuned && (last.tier != Tier::Asm || pass.forced)) return choices;
  }
}

std::vector<std::pair<std::string, Refusal>> declined(const Problem& problem, const Pass& pass,
                                                      const Inventory& inventory, Tier chosen) {
  std::vector<std::pair<std::string, Refusal>> others;
  for (const Backend backend : kForceable) {
    if (backend == Backend::Generated && chosen == Tier::Portable) {
      others.emplace_back("tuned", why_not_tuned(problem, pass, inventory));
    } else if (backend == Backend::Generated && chosen == Tier::Tuned) {
      if (auto reason = why_only_decoded(problem, inventory)) others.emplace_back("tuned", *reason);
    } else if (name_of(backend) != name_of(chosen)) {
      auto reason = refusal(backend, problem);
      if (!reason && backend == Backend::Asm) {
        // Looking at a file may warn, or start its trial. Forcing another backend avoids that.
        const auto unread = [](const AsmKernel& kernel) {
          return std::make_shared<const AsmFile>(AsmFile{kernel});
        };
        const bool is_avoided = pass.forced.value_or(Backend::Asm) != Backend::Asm;
        const Outcome outcome = choose_aiter(
            problem, pass,
            is_avoided ? Inventory{inventory.why_missing, unread, inventory.timings} : inventory);
        if (const auto* refused = std::get_if<Refusal>(&outcome)) reason = *refused;
      }
      const char* otherwise = backend == Backend::Reference ? "it runs only when forced"
                              : pass.forced ? "another backend was forced"
                                            : "the ASM kernels are expected to be faster";
      others.emplace_back(name_of(backend), reason.value_or(otherwise));
    }
  }
  return others;
}

}  // namespace sdpa_rocm
