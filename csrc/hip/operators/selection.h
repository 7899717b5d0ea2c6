// Which backend serves a problem, and why the others do not.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/asm_backward_schedule.h"
#include "backends/asm_schedule.h"

namespace sdpa_rocm {

enum class Backend { Asm, Generated, Reference, Cpu };

std::string_view backend_name(Backend backend);

// Parses the name of a backend that can be forced. `origin` is for the error message.
Backend parse_backend(std::string_view name, std::string_view origin);

// The thread's choice, which outranks SDPA_ROCM_BACKEND. Returns the previous one.
std::optional<Backend> exchange_forced_backend(std::optional<Backend> backend);
std::optional<Backend> thread_backend();
std::optional<Backend> forced_backend();

// Why there are no generated kernels for this GPU, if there are none.
std::optional<std::string> architecture_refusal(const Gpu& gpu);

struct Selection {
  Backend backend;
  std::optional<AsmSchedule> asm_schedule;
};

// Loads and launches nothing. Throws with the reason if the forced backend, or else every
// backend, refuses.
Selection select_backend(const Problem& problem, std::optional<Backend> forced);

struct BackwardSelection {
  Backend backend;
  std::optional<AsmBackwardSchedule> asm_schedule;
};

// The same for backward, except that the generated kernels stand in for a forced ASM backend that
// refuses. SDPA_ROCM_LOG gives each reason for that once.
BackwardSelection select_backward(const Problem& problem, const Gradients& gradients,
                                  std::optional<Backend> forced);

// The backends other than `chosen`, each with its reason.
std::vector<std::pair<Backend, std::string>> declined_backends(const Problem& problem,
                                                               Backend chosen);

}  // namespace sdpa_rocm
