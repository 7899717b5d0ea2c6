#include "selection.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "runtime/settings.h"

namespace sdpa_rocm {
namespace {

constexpr Backend kForceable[] = {Backend::Asm, Backend::Generated, Backend::Reference};
constexpr std::array<std::string_view, 3> kAmdTargets = {"gfx942", "gfx950", "gfx1250"};
constexpr int kOldestNvidiaTarget = 80;
constexpr int64_t kLargestHeadDim = 256;
// Keeps the kernels' 32-bit indices, and the grid of one head, in range.
constexpr int64_t kLargestExtent = 1 << 28;

thread_local std::optional<Backend> backend_of_thread;

std::optional<std::string> generated_refusal(const Problem& problem) {
  if (auto reason = architecture_refusal(*problem.gpu)) return reason;
  if (std::max(problem.head_dim, problem.value_dim) > kLargestHeadDim) {
    return c10::str("the head dimensions of query and value must be at most ", kLargestHeadDim,
                    " on a GPU, got ", problem.head_dim, " and ", problem.value_dim);
  }
  if (std::max({problem.heads, problem.queries, problem.keys}) > kLargestExtent) {
    return c10::str("Hq, Sq and Sk must be at most ", kLargestExtent, " on a GPU, got ",
                    problem.heads, ", ", problem.queries, " and ", problem.keys);
  }
  if (problem.paging && problem.key_heads > 0) {
    const int64_t rows = problem.heads / problem.key_heads * problem.queries;
    if (std::max(rows, problem.key.size(0)) > kLargestExtent) {
      return c10::str("the pages, and Sq * Hq / Hk, must be at most ", kLargestExtent,
                      " on a GPU, got ", problem.key.size(0), " and ", rows);
    }
  }
  return std::nullopt;
}

// For the ASM backend, schedule_asm() has the last word.
std::optional<std::string> refusal(Backend backend, const Problem& problem) {
  if (backend == Backend::Reference || backend == Backend::Cpu) return std::nullopt;
  if (!problem.gpu) return "the tensors are on the CPU";
  if (backend == Backend::Asm) {
    if (problem.gpu->vendor != Vendor::Amd) return "AITER's kernels need an AMD GPU";
    return architecture_refusal(*problem.gpu);
  }
  return generated_refusal(problem);
}

void log_once(const std::string& line) {
  static std::mutex mutex;
  static std::set<std::string> logged;
  const std::lock_guard lock(mutex);
  if (logged.insert(line).second) std::cerr << line;
}

}  // namespace

std::string_view backend_name(Backend backend) {
  constexpr std::string_view kNames[] = {"asm", "generated", "reference", "cpu"};
  return kNames[static_cast<int>(backend)];
}

Backend parse_backend(std::string_view name, std::string_view origin) {
  const Backend* backend = std::ranges::find(kForceable, name, backend_name);
  TORCH_CHECK_VALUE(backend != std::end(kForceable), "sdpa_rocm: ", origin,
                    " must be 'asm', 'generated' or 'reference', got '", name, "'");
  return *backend;
}

std::optional<Backend> exchange_forced_backend(std::optional<Backend> backend) {
  return std::exchange(backend_of_thread, backend);
}

std::optional<Backend> thread_backend() { return backend_of_thread; }

std::optional<Backend> forced_backend() {
  if (backend_of_thread) return backend_of_thread;
  const std::string_view name = backend_setting.value();
  if (name.empty()) return std::nullopt;
  return parse_backend(name, backend_setting.name);
}

std::optional<std::string> architecture_refusal(const Gpu& gpu) {
  if (gpu.vendor == Vendor::Nvidia) {
    if (std::atoi(gpu.architecture.c_str() + std::size("sm")) >= kOldestNvidiaTarget) return {};
    return c10::str("device ", gpu.index, " is ", gpu.architecture, "; NVIDIA GPUs must be sm_",
                    kOldestNvidiaTarget, " or later");
  }
  if (std::ranges::count(kAmdTargets, gpu.architecture) > 0) return std::nullopt;
  return c10::str("device ", gpu.index, " is ", gpu.architecture, "; the supported AMD GPUs are ",
                  c10::Join(", ", kAmdTargets));
}

Selection select_backend(const Problem& problem, std::optional<Backend> forced) {
  const Backend backend = forced.value_or(problem.gpu ? Backend::Generated : Backend::Cpu);
  auto reason = refusal(backend, problem);
  const bool is_amd = problem.gpu && problem.gpu->vendor == Vendor::Amd;
  if (!reason && is_amd && forced.value_or(Backend::Asm) == Backend::Asm) {
    auto outcome = schedule_asm(problem, /*must_be_faster=*/!forced);
    if (auto* schedule = std::get_if<AsmSchedule>(&outcome))
      return {Backend::Asm, std::move(*schedule)};
    if (forced) reason = std::get<Refusal>(outcome);
  }
  if (!reason) return {backend};
  TORCH_CHECK(!forced, "sdpa_rocm: backend '", backend_name(backend),
              "' was forced but cannot serve this call: ", *reason);
  TORCH_CHECK(false, "sdpa_rocm: ", *reason);
}

BackwardSelection select_backward(const Problem& problem, const Gradients& gradients,
                                  std::optional<Backend> forced) {
  if (forced == Backend::Reference || !problem.gpu)
    return {select_backend(problem, forced).backend};
  const auto reason = generated_refusal(problem);
  TORCH_CHECK(!reason, "sdpa_rocm: ", *reason);
  if (problem.gpu->vendor == Vendor::Amd && forced != Backend::Generated) {
    auto outcome = schedule_asm_backward(problem, gradients, /*must_be_faster=*/!forced);
    if (auto* schedule = std::get_if<AsmBackwardSchedule>(&outcome))
      return {Backend::Asm, std::move(*schedule)};
    if (log_setting.is_on()) {
      log_once("sdpa_rocm: backward declined asm: " + std::get<Refusal>(outcome) + "\n");
    }
  }
  return {Backend::Generated};
}

std::vector<std::pair<Backend, std::string>> declined_backends(const Problem& problem,
                                                               Backend chosen) {
  std::vector<std::pair<Backend, std::string>> declined;
  for (const Backend backend : kForceable) {
    if (backend == chosen) continue;
    const char* otherwise = backend == Backend::Reference ? "it runs only when forced"
                            : forced_backend() ? "another backend was forced"
                                               : "the ASM kernels are expected to be faster";
    auto reason = refusal(backend, problem);
    if (!reason && backend == Backend::Asm) {
      const auto outcome = schedule_asm(problem, /*must_be_faster=*/true);
      if (const auto* refused = std::get_if<Refusal>(&outcome)) reason = *refused;
    }
    declined.emplace_back(backend, reason.value_or(otherwise));
  }
  return declined;
}

}  // namespace sdpa_rocm
